"""The change log: a `logs` table in which triggers note each insert and update of other tables.

The store has such a log of its chats, and `install_change_log` adds one to an application's own
SQLite database. To see how one is installed, start at `application_tables`. To see how one is read,
start at `changes`, whose entries `command` and `pages` show.
"""
