"""A store of 100,000 chats and a million spans: `python benchmarks/large_store.py FILE`.

The demo is recorded once. Its chats are then written again and again by the store's own writer, with new ids, times
and wording, in sessions of 50 over 90 days. They have 500 users and 40 customers, and a tenth has a score.
The copies share the demo's request and response bodies.
"""

import functools
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import otel_agent
from otel_agent.demo import agent as demo_agent
from otel_agent.store.db import schema
from otel_agent.store.db.database import Database, open_database
from otel_agent.store.db.rows import Row, Rows, epoch_ms, timestamp
from otel_agent.store.db.statements import insert_new
from otel_agent.store.write import transfer, writer

CHATS, IN_A_SESSION, DAYS = 100_000, 50, 90
RUNAWAYS = 0.11  # the share of chats with 50 spans; the others have 5 on average

chance = random.Random(1)
WORDS = [
    "".join(chance.choices("etaoinshrdlucmfwyp", k=chance.randint(2, 9))) for _ in range(20_000)
]


def prose(words: int) -> str:
    """A few words are common and most are rare, as in a language."""
    return " ".join(WORDS[int(len(WORDS) ** chance.random()) - 1] for _ in range(words))


def recorded_demo(target: Database) -> dict[str, list[Row]]:
    with tempfile.TemporaryDirectory() as folder:
        otel_agent.init(db=f"{folder}/demo.sqlite", session="demo")
        demo_agent.run()
        otel_agent.shutdown()
        with open_database(f"{folder}/demo.sqlite") as source:
            for table in (schema.messages, schema.histories, schema.bodies):
                rows = source.read(
                    lambda c, table=table: [
                        dict(row) for row in c.execute(table.select()).mappings()
                    ]
                )
                target.write(functools.partial(insert_new, table=table, rows=rows))
            return {
                kind: list(rows.values())
                for kind, rows in source.read(lambda c: transfer.read_rows(c, "demo")).items()
            }


def sessions(template: dict[str, list[Row]], first_chat: int = 0) -> Iterator[Rows]:
    """Yield the rows of each session, from the oldest, or from that of `first_chat`."""
    start_ms = time.time_ns() // 10**6 - DAYS * 86_400_000
    for first in range(first_chat, CHATS, IN_A_SESSION):
        rows = Rows()
        for number in range(first, first + IN_A_SESSION):
            chat = template["chat"][2 if chance.random() < RUNAWAYS else chance.randrange(2)]
            shift = start_ms + number * DAYS * 86_400_000 // CHATS - epoch_ms(chat["ts"])
            trace_id, ids = chance.randbytes(16).hex(), {}
            for kind, table in (
                ("chat", rows.chats),
                ("call", rows.calls),
                ("tool_call", rows.tools),
            ):
                for row in (row for row in template[kind] if row["trace_id"] == chat["trace_id"]):
                    ids[row["span_id"]] = chance.randbytes(8).hex()
                    table[trace_id, ids[row["span_id"]]] = (
                        dict.fromkeys(transfer.COLUMNS[kind])
                        | {name: ids.get(value, value) for name, value in row.items()}
                        | {
                            "trace_id": trace_id,
                            "session_id": f"session-{first // IN_A_SESSION:04}",
                        }
                        | {"ts": timestamp((epoch_ms(row["ts"]) + shift) * 10**6)}
                    )
            rows.chats[trace_id, ids[chat["span_id"]]] |= {
                "helper_name": f"helper-{number % 12}",
                "user_message": f"{chat['user_message']} {prose(15)}",
                "assistant_message": prose(80),
                "user_id": f"user-{first // IN_A_SESSION % 500}",
                "attributes_json": f'{{"customer":"customer-{first // IN_A_SESSION % 40}"}}',
            }
            if number % 10 == 0:
                own = {
                    "trace_id": trace_id,
                    "span_id": ids[chat["span_id"]],
                    "ts": rows.chats[trace_id, ids[chat["span_id"]]]["ts"],
                }
                rows.scores[trace_id, own["span_id"]] = own | {
                    "name": "thumbs",
                    "value": number % 30 > 0,
                }
        yield rows


def build(path: Path) -> None:
    if path.exists():
        return
    print(f"Building {path}; this takes a few minutes, once.", file=sys.stderr)
    draft = path.with_suffix(".draft")
    draft.unlink(missing_ok=True)
    with open_database(str(draft)) as database:
        for rows in sessions(recorded_demo(database)):
            database.write(functools.partial(writer.write, rows=rows))
    draft.rename(path)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
