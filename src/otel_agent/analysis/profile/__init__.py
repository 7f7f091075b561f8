"""The profile: what a bill was for, and what a change would save.

`ledger` turns a session into a list of calls whose prompts have sized parts. `division` shares out
their cost. `changes` makes another list from it, and `billing` prices any such list.
"""
