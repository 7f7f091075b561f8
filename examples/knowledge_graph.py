"""A change log for an application's own tables.

Run it, and then `otel-agent logs --db graph.sqlite`.
"""

import json

import sqlalchemy as sa

from otel_agent import install_change_log

TABLES = [
    "nodes (id INTEGER PRIMARY KEY, title TEXT, notes TEXT)",
    "edges (id INTEGER PRIMARY KEY,"
    " from_node_id INTEGER REFERENCES nodes, to_node_id INTEGER REFERENCES nodes)",
    "chats (id INTEGER PRIMARY KEY, helper_name TEXT,"
    " user_message TEXT, assistant_message TEXT, metadata TEXT)",
]

engine = sa.create_engine("sqlite:///graph.sqlite")
with engine.begin() as connection:
    for table in TABLES:
        connection.exec_driver_sql(f"CREATE TABLE IF NOT EXISTS {table}")

install_change_log(engine, ["nodes", "edges", "chats"])

with engine.begin() as connection:
    run = connection.exec_driver_sql
    bees, pollen = (
        run("INSERT INTO nodes (title) VALUES (?)", (title,)).lastrowid
        for title in ("Bees", "Pollen")
    )
    run("INSERT INTO edges (from_node_id, to_node_id) VALUES (?, ?)", (bees, pollen))
    run("UPDATE nodes SET notes = 'They dance.' WHERE id = ?", (bees,))
    usage = {"total_tokens": 1200, "estimated_cost_usd": 0.0031, "tools_used": ["create_edge"]}
    run(
        "INSERT INTO chats VALUES (NULL, 'librarian', 'Link bees to pollen', 'Linked.', ?)",
        (json.dumps(usage),),
    )
