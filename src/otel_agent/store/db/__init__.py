"""The database itself: its tables, its migrations, and connections to SQLite and PostgreSQL."""
