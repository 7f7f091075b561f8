"""Long chats, long sessions and large stores: the shortcuts give the same figures as reading everything."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

import otel_agent
from otel_agent.analysis.pages import session_page
from otel_agent.outputs import span_queue
from otel_agent.store.read.day_cache import DayCache
from otel_agent.web import outline
from support import cli
from support.web import serve


def ask(provider, messages, model="gpt-5"):
    return provider.http().post(
        "http://model.invalid/v1/chat/completions", json={"model": model, "messages": messages}
    )


def test_every_step_of_a_long_chat_is_a_few_links_away(provider, store, site, monkeypatch):
    monkeypatch.setattr(outline, "_MAX_SHOWN", 20)
    monkeypatch.setattr(outline, "_MAX_SIDE_BY_SIDE", 5)
    monkeypatch.setattr(outline, "_MAX_COLUMNS", 2)
    with otel_agent.chat():
        for number in range(30):
            ask(provider, [{"role": "user", "content": "hello"}])
            otel_agent.traced_tool(name=f"tool{number % 3 if number < 20 else 9}")(str)(number)
    shown, waiting, visited = set(), ["chat-1"], set()

    while waiting:
        visited.add(step := waiting.pop())
        page = site.get("/evals/chats/1", params={"step": step}).text
        shown.update(here := re.findall(r'<a id="(\w+-\d+)" class="step"', page))
        assert step in here
        assert len(here) < 20
        waiting += (
            set(re.findall(r'class="step closed" href="[^"]*step=([\w-]+)', page))
            - visited
            - {*waiting}
        )

    assert len(shown) == 61
    assert len(site.data("/chats/1")["calls"]) == 30


@pytest.mark.both_stores
@pytest.mark.parametrize("seed", range(3))
def test_a_long_session_has_the_figures_of_a_short_one(
    provider, default_store, clock, site, monkeypatch, seed
):
    def work(depth):
        for _ in range(rng.randrange(4)):
            clock.wait(rng.random())
            model = rng.choice(["gpt-5", "gpt-4o-mini", "gpt-5", "unlisted"][: 2 + seed])
            usage = {
                "input": rng.randrange(900, 999),
                "cached": rng.choice([0, 800]),
                "model": model,
            }
            provider.fail(500) if rng.random() < 0.1 else provider.reply(**usage)
            ask(provider, [{"role": "user", "content": "hello"}], model)
            if depth < 2 and rng.random() < 0.4:
                otel_agent.traced_tool(otel_agent.traced_chat(helper=rng.choice("ab"))(work))(
                    depth + 1
                )

    rng = random.Random(seed)
    otel_agent.init(session="long")
    for _ in range(12):
        otel_agent.traced_chat(work)(0)
    otel_agent.traced_tool(str)("outside any chat")
    monkeypatch.setattr(session_page, "_REQUESTS_ON_A_PAGE", 5)
    whole = [site.data("/sessions/long", page=page) for page in (1, 3, 4)]
    monkeypatch.setattr(session_page, "MAX_CHATS", 3)

    for expected in whole:
        found = site.data("/sessions/long", page=expected["page"])
        assert expected["is_whole"] is True
        assert found["is_whole"] is False
        for name in ("info", "report", "chat_ids", "has_more", "running"):
            assert found[name] == expected[name]
    assert "only the requests on this page were checked" in site.words("/sessions/long")


def without_the_cache(_, connection, name, compute, period, on_new_day):
    return compute(period)


@pytest.mark.both_stores
def test_kept_sums_of_days_follow_every_change(agent, store, clock, site, monkeypatch):
    def check():
        for period in ({}, {"since": since, "until": "yesterday"}, {"until": last_start}):
            found = site.data("/analytics", **period)
            with monkeypatch.context() as patched:
                patched.setattr(DayCache, "results", without_the_cache)
                expected = site.data("/analytics", **period)
            assert found == expected

    clock.wait(-5 * 86_400)
    for day in range(5):
        agent.user(f"day {day}").use(
            "grep", {"day": day}, "found", seconds=1, model="gpt-4o-mini"
        ).answer()
        clock.wait(86_400)
    last_start, since = store.chats()[-1].ts, store.chats()[2].ts
    check()
    for change in (
        "UPDATE llm_chats SET estimated_cost_usd = 7, helper_name = 'renamed' WHERE id = 2",
        "UPDATE llm_chats SET ts = '2020-01-01T00:00:00.000Z' WHERE id = 3",
        "UPDATE tool_calls SET success = 0 WHERE id = 1",
        "INSERT INTO scores (ts, trace_id, span_id, name, value) SELECT ts, trace_id, '1', 'good', id FROM llm_chats",
        "DELETE FROM scores WHERE id = 2",
        "DELETE FROM llm_chats WHERE id = 1",
        "INSERT INTO llm_chats (ts, estimated_cost_usd) VALUES ('2021-02-30 is no date', 1)",
    ):
        store.query(change)
        check()
    assert site.data("/analytics")["total"]["cost_usd"] > 8


def test_a_resent_history_waits_in_the_queue_only_once(provider, store, monkeypatch):
    monkeypatch.setattr(span_queue, "_MAX_UNSHARED_CONTENT_BYTES", 0)
    monkeypatch.setattr(span_queue, "_MAX_CONTENT_BYTES", 400_000)
    rng, histories = (
        random.Random(14),
        [[{"role": "user", "content": name * 9000}] * 2 for name in "ab"],
    )
    assert otel_agent.flush(60)
    with store.connect() as other, otel_agent.chat():
        other.execute("BEGIN IMMEDIATE")
        for _ in range(120):
            history = rng.choice(histories)
            history[len(history) - (len(history) > 4) * rng.choice([0, 0, 0, 2]) :] = [
                {"role": "assistant", "content": rng.randbytes(200).hex()}
            ]
            ask(provider, history)

    assert sum(len(request.body) for request in provider.requests) > 2_000_000
    assert [store.bodies(call)[0] for call in store.calls()] == [
        request.body for request in provider.requests
    ]


@pytest.mark.slow
@pytest.mark.both_stores
def test_one_trace_through_several_servers_at_once(default_store):
    def span(trace, number):
        fields = {
            "gen_ai.operation.name": "chat" if number > 1 else "invoke_agent",
            "gen_ai.request.model": "gpt-5",
        }
        usage = (
            {"gen_ai.usage.input_tokens": 100, "gen_ai.usage.output_tokens": 20}
            if number > 1
            else {}
        )
        pairs = [{"key": key, "value": {"stringValue": value}} for key, value in fields.items()]
        pairs += [{"key": key, "value": {"intValue": value}} for key, value in usage.items()]
        ids = {
            "traceId": f"{trace:032x}",
            "spanId": f"{number:016x}",
            "parentSpanId": f"{1:016x}" * (number > 1),
        }
        return ids | {
            "name": "step",
            "startTimeUnixNano": 10**18,
            "endTimeUnixNano": 10**18 + number,
            "attributes": pairs,
        }

    def send(start):
        export = {
            "resourceSpans": [
                {"scopeSpans": [{"scope": {"name": "theirs"}, "spans": spans[start : start + 4]}]}
            ]
        }
        url, headers = f"{urls[start % 3]}/v1/traces", {"content-type": "application/json"}
        return client.post(url, content=json.dumps(export), headers=headers).status_code

    spans = [span(trace, number) for trace in (1, 2, 3) for number in range(1, 101)] * 2
    random.Random(14).shuffle(spans)
    with serve() as one, serve() as two, serve() as three, httpx2.Client(timeout=60) as client:
        urls = (one, two, three)
        with ThreadPoolExecutor(6) as pool:
            assert set(pool.map(send, range(0, len(spans), 4))) == {200}

    assert [(chat.llm_calls_count, chat.total_tokens) for chat in default_store.chats()] == [
        (99, 99 * 120)
    ] * 3
    assert cli.data("usage")["total"]["cost_usd"] == pytest.approx(297 * 0.000325)
