"""Searching chats."""

import random
import threading

import pytest

from otel_agent.store.read import search_index
from support.agent import chat_about

pytestmark = pytest.mark.both_stores

TEXTS = [
    "東京の天気はどうですか",
    "Почему ТЕСТ падает",
    "ما هو الطقس في القاهرة",
    "อากาศวันนี้เป็นอย่างไร",
    "Die Straße ist gesperrt",
    "fix the flaky test_router (100%)",
    "the test is flaky 🐛",
]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        *[
            ("天気", [0]),
            ("京", [0]),
            ("тест", [1]),
            ("الطقس", [2]),
            ("วันนี้", [3]),
            ("STRASSE", [4]),
            ("🐛", [6]),
        ],
        *[
            ("flak test", [6, 5]),
            ('"flaky test"', [5]),
            ("“is flaky”", [6]),
            ("router", [5]),
            ("ｆｉｘ", [5]),
        ],
        *[
            ("100%)", [5]),
            ("%", [5]),
            ("laky", []),
            ("flaky OR тест", []),
            ("answer3", [3]),
            ('"', range(6, -1, -1)),
        ],
    ],
)
def test_any_script_and_no_operators(provider, store, site, query, expected):
    for number, text in enumerate(TEXTS):
        provider.reply(f"answer{number}")
        provider.ask(text)

    assert site.requests(q=query) == [TEXTS[number] for number in expected]


@pytest.mark.slow
def test_the_index_finds_what_reading_every_chat_finds(store, site, monkeypatch):
    chance = random.Random(1)

    def text(length):
        return "".join(chance.choices("abcß É_-.%東京天気กาศ한글яЯ🐛  ", k=length))

    for _ in range(150):
        with chat_about("x", text(25)):
            pass
    queries = [text(chance.randint(1, 3)) for _ in range(80)]
    expected = [site.requests(q=query) for query in queries]
    used, candidates = [], search_index.Index.candidates
    monkeypatch.setattr(search_index, "_MAX_UNINDEXED", 10)
    monkeypatch.setattr(search_index, "_INDEXED_AT_ONCE", 20)
    monkeypatch.setattr(
        search_index.Index, "candidates", lambda *given: used.append(candidates(*given)) or used[-1]
    )
    site.requests()
    for thread in threading.enumerate():
        if thread.name == "otel-agent search":
            thread.join()

    assert [site.requests(q=query) for query in queries] == expected
    assert sum(bool(found) for found in used) > 30
