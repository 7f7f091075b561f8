"""A made-up week of a bicycle shop's agents, with the week before for comparison. It has three recurring problems,
and now and then a timeout.

The support agent's prompt v8 makes it search in circles, the refunds agent's prompt starts with the time and so breaks
the cache, and the supplier's stock service is failing.
"""

import base64
import functools
import random
import re
import time
from collections.abc import Iterator
from importlib import resources

from otel_agent.base import attributes as attr
from otel_agent.base.redaction import Redactor
from otel_agent.demo.made_up_chat import Conversation, MadeUpChat
from otel_agent.evals import scenario_runs
from otel_agent.receiver.ingest import ReceivedIngest
from otel_agent.settings import Settings
from otel_agent.store.db.snapshots import Snapshot, snapshot_or_empty
from otel_agent.store.read import loading, sessions

_DAY = 86_400 * 10**9
_RULES = "".join(
    f"Rule {number}. For {thing}, {rule}\n"
    for number, (thing, rule) in enumerate(
        (
            (thing, rule)
            for thing in (
                "bicycles",
                "e-bikes",
                "helmets",
                "tyres",
                "lights",
                "locks",
                "clothes",
                "spare parts",
            )
            for rule in (
                "returns are free within 30 days of delivery, if the customer has the order's number.",
                "a refund goes to the original card, and arrives within five working days.",
                "look the order up before you promise a day, and name the carrier.",
                "damage in transit needs a photo, which the customer sends within a week.",
                "never guess a price or a size. Ask the customer, or look in the catalogue.",
                "hand over to a person if the customer asks for one, or if it is about safety.",
            )
        ),
        1,
    )
)
_SUPPORT = {
    "v7": f"You answer customers of a bicycle shop. If the help pages have no answer, say so.\n{_RULES}",
    "v8": f"You answer customers of a bicycle shop. Keep searching until you have an answer.\n{_RULES}",
}
_REFUNDS = f"It is now {{time}}. You decide on refunds for a bicycle shop.\n{_RULES}"
_NOT_IN_THE_HELP = (
    "Is my battery under warranty?",
    "Can I pay in instalments?",
    "Do you ship to Norway?",
)
_ITEMS = ("helmet", "rear light", "gravel tyre", "chain lock", "rain jacket", "saddle")


def add(chosen: Settings, path: str) -> int:
    """Return the number of chats. A store that has more than the demo's own run gets none. Raises StoreError."""
    with snapshot_or_empty(path) as store:
        if not all(re.fullmatch("demo-[0-9a-f]{6}", name) for name in sessions.names(store, 100)):
            return 0
    chance, now_ns, ingest = (
        random.Random(7),
        time.time_ns(),
        ReceivedIngest(path, chosen, Redactor({}), None),
    )
    with ingest.database as database:
        talks = list(_conversations(chance, now_ns))
        runs = {version: list(_scenarios(chance, version, now_ns)) for version in _SUPPORT}
        talks += [talk for run in runs.values() for talk, _ in run]
        spans = [span for talk in talks for span in talk.spans]
        ingest.write(spans)
        for version, run in runs.items():
            database.write(
                functools.partial(
                    _store_run, version=version, results=[result for _, result in run]
                )
            )
    return sum(span.name.startswith("invoke_agent") for span in spans)


def _conversations(chance: random.Random, now_ns: int) -> Iterator[Conversation]:
    ages = [
        day + chance.uniform(0.02, 1)
        for day in range(14)
        for _ in range(chance.randint(5, 8) + 4 * (day < 7))
    ]
    for number, days_ago in enumerate(sorted(ages, reverse=True), 4101):
        user, story = (
            f"customer-{chance.randint(1, 12)}",
            chance.choices((_support, _refund, _restock), (6, 2, 2))[0],
        )
        kind, user = {_refund: ("refund", user), _restock: ("restock", "warehouse")}.get(
            story, ("visit", user)
        )
        talk = Conversation(chance, f"{kind}-{number}", user, now_ns - int(days_ago * _DAY))
        story(talk, days_ago)
        yield talk


def _support(talk: Conversation, days_ago: float) -> None:
    chance, version = talk.chance, "v8" if days_ago < 4 else "v7"
    topics = chance.sample(
        ("order", "return", chance.choice(_NOT_IN_THE_HELP)), chance.randint(1, 3)
    )
    for topic in topics:
        chat, is_good = _ask_support(talk, version, topic)
        if chance.random() < 0.6:
            chat.rate(
                "thumbs",
                is_good and chance.random() < 0.92,
                None if is_good else "It took ages, and did not help.",
            )
        chat.rate(
            "helpful", round(chance.uniform(0.7, 1) if is_good else chance.uniform(0.1, 0.4), 2)
        )
        talk.wait(40)


def _ask_support(talk: Conversation, version: str, topic: str) -> tuple[MadeUpChat, bool]:
    chat, chance = (
        MadeUpChat(talk, "support", "gpt-5-mini", _SUPPORT[version], version),
        talk.chance,
    )
    order, item = chance.randint(1000, 9999), chance.choice(_ITEMS)
    if topic == "order":
        chat.hear(f"Where is order {order}?")
        chat.use(
            "find_order",
            {"number": order},
            {"item": item, "state": "shipped", "parcel": f"PX-{order % 97}"},
        )
        chat.use("track_parcel", {"code": f"PX-{order % 97}"}, "in transit, due on Thursday", 0.6)
        chat.answer(f"Your {item} has shipped, and is due on Thursday.")
    elif topic == "return":
        chat.hear(f"Can I still return the {item}?")
        chat.use(
            "search_help", {"query": "returns"}, ["Returns are free within 30 days of delivery."]
        )
        chat.answer("Yes. Returns are free within 30 days of delivery.")
    else:
        chat.hear(topic)
        word = max(topic.strip("?").split(), key=len).lower()
        guesses = [
            f"{word} {more}".strip()
            for more in ("", "policy", "terms", "faq", "help", "rules", "info", "guide")
        ]
        for guess in (guesses * 2)[: chance.randint(9, 16) if version == "v8" else 1]:
            chat.use("search_help", {"query": guess}, [])
        chat.answer(
            "I could not find anything."
            if version == "v8"
            else "I do not know, so I have asked a colleague."
        )
        return chat, version != "v8"
    return chat, True


def _refund(talk: Conversation, days_ago: float) -> None:
    chance, order = talk.chance, talk.chance.randint(1000, 9999)
    chat = MadeUpChat(talk, "refunds", "gpt-5", _REFUNDS, "v3")
    photo = base64.b64encode(
        resources.files("otel_agent.demo").joinpath("parcel.png").read_bytes()
    ).decode()
    chat.hear(
        f"Order {order} came in a crushed box. Can I have my money back?",
        {"type": "blob", "modality": "image", "mime_type": "image/png", "content": photo},
    )
    chat.use(
        "find_order",
        {"number": order},
        {"item": chance.choice(_ITEMS), "state": "delivered", "paid": 59.0},
    )
    checker = MadeUpChat(
        talk, "fraud-check", "claude-haiku-4-5", "You rate the risk of a refund.", "v1", chat
    )
    checker.hear(f"Rate the refund of order {order}.")
    checker.use("refund_history", {"order": order}, {"refunds_this_year": chance.randint(0, 1)})
    checker.answer("The risk is low.")
    if chance.random() < 0.3:
        return chat.fail("TimeoutError: the payment service did not answer", 30)
    chat.use("issue_refund", {"order": order, "amount": 59.0}, {"state": "sent"}, 1.5)
    chat.answer("I have refunded $59.00. It reaches your card within five working days.")
    return chat.rate("thumbs", chance.random() < 0.9)


def _restock(talk: Conversation, days_ago: float) -> None:
    chat = MadeUpChat(
        talk,
        "restock",
        "claude-haiku-4-5",
        "You reorder what a bicycle shop is running out of.",
        "v2",
    )
    chat.hear("Reorder what is running low.")
    items = talk.chance.sample(_ITEMS, 5)
    failing = items[1::2] if days_ago < 6 else []
    for item in items:
        if item in failing:
            chat.use(
                "supplier_stock", {"item": item}, "HTTP 503: the supplier is busy", 3, fails=True
            )
        else:
            chat.use(
                "supplier_stock", {"item": item}, {"available": talk.chance.randint(5, 80)}, 0.7
            )
    chat.answer(f"I have reordered {len(items) - len(failing)} of {len(items)} items.")


def _scenarios(
    chance: random.Random, version: str, now_ns: int
) -> Iterator[tuple[Conversation, scenario_runs.Result]]:
    for name, topic in (
        ("order", "order"),
        ("return", "return"),
        ("warranty", _NOT_IN_THE_HELP[0]),
    ):
        talk = Conversation(chance, f"scenario-{name}-{version}", None, now_ns - _DAY // 24)
        chat, is_good = _ask_support(talk, version, topic)
        talk.spans[0].attributes = {
            **talk.spans[0].attributes,
            attr.DATASET_ID: "support",
            attr.SCENARIO_ID: name,
        }
        problems = [] if is_good else ["no_findings: loop: search_help found nothing each time"]
        yield (
            talk,
            scenario_runs.Result(
                name, None, 1, f"{chat.trace_id:032x}", "passed" if is_good else "failed", problems
            ),
        )


def _store_run(store: Snapshot, version: str, results: list[scenario_runs.Result]) -> None:
    run_id = scenario_runs.begin(
        store, "support", "support:ask", 1.0, len(results), f"prompt-{version}"
    )
    for result in results:
        (chat,) = loading.read_trace(store, result.trace_id).chats
        result.cost_usd, result.total_tokens = chat.estimated_cost_usd, chat.total_tokens
        result.tool_calls, result.latency_ms, result.answer = (
            chat.tool_calls_count,
            chat.latency_ms,
            chat.assistant_message,
        )
        scenario_runs.add(store, run_id, result)
