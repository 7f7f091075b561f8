"""Rerun: send one recorded call again, changed, and compare the replies.

`command` ties the steps together. `recorded_call` reads the call, `edits` changes its request,
`destinations` finds the address and the key, `sending` makes the calls, and `report` shows them.
"""
