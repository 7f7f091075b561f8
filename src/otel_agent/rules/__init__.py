"""Decides what a step, a loop, a failed tool, a limit and a replay are.

Limits use these rules while a program runs, and `diagnose` uses them afterwards. They are pure, so
the two agree.
"""
