"""Adding a made-up week to a store, with the week before it and two runs of scenarios."""

import functools
import random
import re
import time
from typing import NamedTuple

from otel_agent.base.redaction import Redactor
from otel_agent.demo import stories
from otel_agent.demo.made_up_chat import Agent, Conversation
from otel_agent.evals import scenario_runs
from otel_agent.receiver.ingest import ReceivedIngest
from otel_agent.settings import Settings
from otel_agent.spans import SpanData
from otel_agent.store.db.snapshots import Snapshot, snapshot_or_empty
from otel_agent.store.read import loading, sessions

_HOUR_NS = 3600 * 10**9
_DAY_NS = 24 * _HOUR_NS
_SEED = 7  # so that everybody sees the same week
_FIRST_SESSION_NUMBER = 4101
_DEMO_SESSION = re.compile("demo-[0-9a-f]{6}")  # of a run of the scripted agent
_MAX_SESSIONS_CHECKED = 100

_DATASET_ID = "support"
_TOPIC_BY_SCENARIO = {"order": "order", "return": "return", "warranty": stories.WARRANTY_QUESTION}


class _MadeUpRun(NamedTuple):
    """A run of the scenarios. Its results get their figures once the spans are stored."""

    label: str
    spans: list[SpanData]
    results: list[scenario_runs.Result]


def add(settings: Settings, path: str) -> int:
    """Add the week to a store, and return the number of its chats. Raises StoreError.

    A store that holds more than runs of the scripted agent gets none.
    """
    with snapshot_or_empty(path) as store:
        session_ids = sessions.names(store, _MAX_SESSIONS_CHECKED)
    if not all(_DEMO_SESSION.fullmatch(session_id) for session_id in session_ids):
        return 0

    rng = random.Random(_SEED)
    now_ns = time.time_ns()
    spans = _conversation_spans(rng, now_ns)
    runs = [
        _run_scenarios(rng, agent, start_ns=now_ns - _HOUR_NS)
        for agent in (stories.SUPPORT_V7, stories.SUPPORT_V8)
    ]
    for run in runs:
        spans += run.spans

    ingest = ReceivedIngest(path, settings, Redactor({}), None)
    with ingest.database as database:
        ingest.write(spans)
        for run in runs:
            database.write(functools.partial(_store_run, run=run))
    chats = [span for span in spans if span.name.startswith("invoke_agent")]
    return len(chats)


def _conversation_spans(rng: random.Random, now_ns: int) -> list[SpanData]:
    """Make up the conversations of two weeks, the oldest first, and return their spans."""
    spans = []
    for number, days_ago in enumerate(_ages_in_days(rng), _FIRST_SESSION_NUMBER):
        user = f"customer-{rng.randint(1, 12)}"
        (kind,) = rng.choices(("visit", "refund", "restock"), weights=(6, 2, 2))
        if kind == "restock":
            user = "warehouse"
        start_ns = now_ns - int(days_ago * _DAY_NS)
        conversation = Conversation(rng, session=f"{kind}-{number}", user=user, start_ns=start_ns)
        if kind == "visit":
            stories.visit(conversation, days_ago)
        elif kind == "refund":
            stories.refund(conversation)
        else:
            stories.restock(conversation, days_ago)
        spans += conversation.spans
    return spans


def _ages_in_days(rng: random.Random) -> list[float]:
    """Return how long ago each conversation began, the oldest first. This week is the busier."""
    ages = []
    for day in range(14):
        conversations = rng.randint(5, 8)
        if day < 7:
            conversations += 4
        ages += [day + rng.uniform(0.02, 1) for _ in range(conversations)]
    return sorted(ages, reverse=True)


def _run_scenarios(rng: random.Random, agent: Agent, start_ns: int) -> _MadeUpRun:
    """Make up a run of the scenarios against one version of the support agent."""
    run = _MadeUpRun(label=f"prompt-{agent.prompt_version}", spans=[], results=[])
    for scenario_id, topic in _TOPIC_BY_SCENARIO.items():
        session = f"scenario-{scenario_id}-{agent.prompt_version}"
        conversation = Conversation(rng, session=session, user=None, start_ns=start_ns)
        chat, is_good = stories.ask_support(conversation, agent, topic)
        chat.mark_as_scenario(_DATASET_ID, scenario_id)

        result = scenario_runs.Result(
            scenario_id, name=None, attempt=1, trace_id=f"{chat.trace_id:032x}", verdict="passed"
        )
        if not is_good:
            result.verdict = "failed"
            result.problems = ["no_findings: loop: search_help found nothing each time"]
        run.spans.extend(conversation.spans)
        run.results.append(result)
    return run


def _store_run(store: Snapshot, run: _MadeUpRun) -> None:
    """Store a run, and give each result the figures of its stored chat."""
    run_id = scenario_runs.begin(
        store,
        dataset_id=_DATASET_ID,
        target="support:ask",
        min_pass_rate=1.0,
        planned=len(run.results),
        label=run.label,
    )
    for result in run.results:
        (chat,) = loading.read_trace(store, result.trace_id).chats
        result.cost_usd = chat.estimated_cost_usd
        result.total_tokens = chat.total_tokens
        result.tool_calls = chat.tool_calls_count
        result.latency_ms = chat.latency_ms
        result.answer = chat.assistant_message
        scenario_runs.add(store, run_id, result)
