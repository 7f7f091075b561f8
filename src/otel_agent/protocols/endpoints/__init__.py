"""Reads the billed APIs that need no protocol of their own, such as those for images or speech.

`table` lists them, and `endpoint` reads a call to any of them. `usage` finds the counts in a
response, and `forms` turns an upload into JSON.
"""
