"""Counting what has been spent under each set of limits.

A `Budget` is one count against one `Limits`. A model call reserves an estimate in each of its
budgets when it starts, and replaces that by what it really spent when it ends.

- `amounts` and `estimates` say how much a call counts for, and `reservations` holds that room.
- `budget` checks one count against its limits. `accounting` changes several counts at once.
- `run_budgets` and `period_budgets` are the budgets that several processes share.
- `chat_limits` holds the budgets of one chat, and `ledger` says which budgets apply where.
"""
