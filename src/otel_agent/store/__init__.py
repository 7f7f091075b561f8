"""The store keeps what was recorded, in SQLite or PostgreSQL. All of the core's SQL is here.

`db` defines the tables and opens connections. `write` turns spans into rows, `reconcile` fits other
libraries' spans to the stored ones, and `read` has the queries.
"""
