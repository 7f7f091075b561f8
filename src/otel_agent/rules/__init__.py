"""Judgements that limits make while a program runs, and `diagnose` makes afterwards. Pure, so the two agree."""
