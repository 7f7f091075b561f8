"""Agents whose prompts and frames share no word with our phrases, and the people who look alike."""

import itertools
import json

import pytest

import otel_agent
from otel_agent import LimitExceeded, Limits
from otel_agent.rules import loops, tool_purposes
from support import cli
from support.agent import Agent, TextAgent
from support.both_ways import store, summary, way  # noqa: F401

TASK = "Finde den Schlüssel."
PLACES = ("Küche", "Keller", "Garten", "Flur", "Dachboden", "Garage")
FINDS = ("ein Topf", "zwei Kisten", "nur Laub", "eine Vase", "viel Staub", "ein Rad")

# Each has its system prompt, and makes the reply and the message of a step.
AGENTS = {
    "German, a label": (
        "Du steuerst einen Roboter. Befehle: suche ORT.",
        lambda place, find, n: (f"suche {place}", f"Rückmeldung des Roboters: {find}"),
    ),
    "a counter at the start, and prose": (
        "Beschreibe, was der Roboter tun soll.",
        lambda place, find, n: (f"Sieh nun in {place} nach.", f"[Zug {n + 1}] {find}"),
    ),
    "a question at the end": (
        "Du spielst ein Abenteuer. Befehle: betrete RAUM.",
        lambda place, find, n: (f"betrete {place}", f"{find}\nNoch {20 - n} Züge. Was tust du?"),
    ),
    "Chinese": (
        "你是一个机器人。可用命令：查看 地点。",
        lambda place, find, n: (f"查看 {place}", f"【环境】{find}"),
    ),
    "a thought, and a marked line": (
        "Pense d'abord. Termine par ORDRE: suivi d'un lieu.",
        lambda place, find, n: (
            f"Essayons ailleurs.\nORDRE: {place}",
            f"Retour de l'outil → {find}",
        ),
    ),
    "a shell with no frame": (
        "Bedienst du ein Terminal, so antworte knapp.",
        lambda place, find, n: (f"ls -l /haus/{n}", f"{find}\n{place}"),
    ),
    "a game with no frame": (
        "Verben: gehe, nimm.",
        lambda place, find, n: (f"gehe {place}", f"Im Raum {place} liegt {find}."),
    ),
    "Finnish, a symbol": (
        "Olet agentti. Komennot: hae.",
        lambda place, find, n: (f"hae {place}", f"Tulos » {find}"),
    ),
    "code, in a tag": (
        "Antworte mit ```python und Quelltext.",
        lambda place, find, n: (
            f"```python\nschau('{place}')\n```",
            f"<rueckgabe>{find}</rueckgabe>",
        ),
    ),
}


@pytest.mark.both_stores
@pytest.mark.parametrize("style", AGENTS)
def test_one_task_is_one_chat_from_its_first_step(provider, store, style):
    system, step = AGENTS[style]
    agent = TextAgent(provider, system=system).user(TASK)

    for n, (place, find) in enumerate(zip(PLACES, FINDS, strict=True)):
        agent.step(*step(place, find, n))
    agent.answer("Der Schlüssel ist nicht im Haus.")
    agent.user("Schade. Wo könnte er sonst sein?").answer("Vielleicht im Auto.")

    assert summary(store) == [(TASK, 7, 6), ("Schade. Wo könnte er sonst sein?", 1, 0)]
    first = store.chats()[0]
    assert (first.status, first.unpriced_calls) == ("ok", 0)
    assert first.assistant_message == "Der Schlüssel ist nicht im Haus."
    results = [json.loads(tool.result_json) for tool in sorted(store.tools(), key=_start)]
    assert [find in result for find, result in zip(FINDS, results, strict=True)] == [True] * 6
    assert cli.findings() == []


def _start(row):
    return row.ts, row.ts_extra_us


@pytest.mark.parametrize("style", AGENTS)
def test_a_runaway_is_stopped_though_its_frame_counts_on(provider, default_store, style):
    otel_agent.init(limits=Limits(max_repeats=3))
    system, step = AGENTS[style]
    agent = TextAgent(provider, system=system).user(TASK)

    with pytest.raises(LimitExceeded):
        for n in range(20):
            place = min(n, 3)
            reply, _ = step(PLACES[place], FINDS[place], place)
            agent.step(reply, step(PLACES[place], FINDS[place], n)[1])

    assert default_store.only_chat().status == "limited"
    assert len(provider.requests) == 7


def test_the_joined_steps_count_against_the_tasks_limit(provider, default_store):
    otel_agent.init(limits=Limits(max_llm_calls=4))
    system, step = AGENTS["German, a label"]
    agent = TextAgent(provider, system=system).user(TASK)

    with pytest.raises(LimitExceeded):
        for n, (place, find) in enumerate(zip(PLACES, FINDS, strict=True)):
            agent.step(*step(place, find, n))
            default_store.chats()  # so that the rows to be joined are already stored

    assert default_store.only_chat().llm_calls_count == len(provider.requests) == 4


WORDS = ("cat", "dog", "house", "tree", "river")
CODE = "Try this:\n```python\nprint(total)\n```"
# Each makes the message of a turn, and the reply to it.
PEOPLE = {
    "a template around every message": lambda word: (f"[Ann, 10:02] tell {word}", f"A {word}."),
    "translations": lambda word: (f"Übersetze: {word}", word[::-1]),
    "a signature": lambda word: (f"Mehr zu {word}.\n-- \nViele Grüße, Ann", f"Gern, {word}."),
    "sources and a question": lambda word: (f"Quellen:\n{word}\n\nWas ist {word}?", f"Ein {word}"),
    "a bot that answers with commands": lambda word: (
        f"zeig {word[::-1]}",
        f"grep -r {word} /home",
    ),
    "a classifier": lambda word: (f"Der {word} war gut.\nGern wieder.", "positiv"),
    "pasted tracebacks": lambda word: (
        f'Traceback (most recent call last):\n  File "a.py"\nNameError: {word}',
        CODE,
    ),
    "pasted output": lambda word: (f"Output:\n{word}", CODE),
}


@pytest.mark.parametrize("style", PEOPLE)
def test_people_stay_apart(provider, store, style):
    person = TextAgent(provider, system="Hilf. Nutze ``` oder positiv und negativ.")
    if style.startswith("pasted"):
        person.user("Write a script.").answer(CODE)

    for word in WORDS:
        message, reply = PEOPLE[style](word)
        person.user(message).answer(reply)

    assert {(calls, tools) for _, calls, tools in summary(store)} == {(1, 0)}


HABITS = {
    "a label after a greeting": [
        ("Hi", "Hello, how can I help?"),
        *((f"Translate to French: {word}", f"Le {word[::-1]}") for word in WORDS),
    ],
    "a signature from the second mail on": [
        ("My order is late.", "We will check."),
        *((f"Also the {word}.\n\nSent from my phone", "We have noted it.") for word in WORDS),
    ],
    "a person who refines a query": [
        ("all customers", "SELECT * FROM customers;"),
        *((f"only customers with a {word}", f"SELECT {word} FROM customers;") for word in WORDS),
    ],
}


@pytest.mark.parametrize("habit", HABITS)
def test_peoples_habits_are_no_frames(provider, store, habit):
    person = TextAgent(provider, system="Help. Write SQL as one SELECT.")

    for message, reply in HABITS[habit]:
        person.user(message).answer(reply)

    assert {(calls, tools) for _, calls, tools in summary(store)} == {(1, 0)}


def test_the_next_ticket_is_progress():
    detector = loops.LoopDetector()
    for turn in range(4):
        step = loops.Step.of_tool("get_next_ticket", {}, {"ticket_id": turn}, False, turn)
        series = detector.add(step)

    assert series[0].repeats == 1


def repeats_of(*results):
    detector = loops.LoopDetector()
    for turn, result in enumerate(results):
        series = detector.add(loops.Step.of_tool("send", {"to": "ann"}, result, False, turn))
    return series[0].repeats


@pytest.mark.parametrize(
    "result",
    [
        lambda n: {"ok": True, "message_id": f"m-{n}", "meta": {"tookMs": n}},
        lambda n: json.dumps({"status": "queued", "createdAt": f"2026-01-31T09:0{n}:00Z"}),
        lambda n: {"messages": [{"id": f"wamid.{n}"}]},
        lambda n: f"Sent at 09:05:0{n} in {n}0 ms (request id: r{n})",
        lambda n: f"Accepted as 123e4567-e89b-12d3-a456-42661417400{n}",
        lambda n: f"Rate limited. req_8f3a92bc{n}1",
    ],
)
def test_a_new_id_or_time_is_no_new_result(result):
    assert repeats_of(*map(result, range(1, 5))) == 4


@pytest.mark.parametrize(
    "result",
    [
        lambda n: {"items": [{"id": 2 * n}, {"id": 2 * n + 1}]},
        lambda n: {"job_id": "j", "progress": 10 * n},
        lambda n: {"date": f"2026-01-0{n}", "free": True},
        lambda n: {"next_page_token": f"t{n}", "paid": n},
        lambda n: f"Processed file_00{n}.txt",
    ],
)
def test_other_changes_are_progress(result):
    assert repeats_of(*map(result, range(1, 5))) == 1


@pytest.mark.parametrize(
    ("pages", "is_loop"), [(itertools.count, False), (lambda: itertools.repeat(1), True)]
)
def test_a_screenshot_is_part_of_the_result(provider, default_store, pages, is_loop):
    otel_agent.init(limits=Limits(max_repeats=5, warn_only=True))
    agent = Agent(provider).user("Find May.")

    for page in itertools.islice(pages(), 8):
        agent.use("click", {"target": "Next"}, "Clicked")
        picture = {"url": f"data:image/png;base64,AAA{page}"}
        agent.user([{"type": "image_url", "image_url": picture}])
    agent.answer("Here it is.")

    assert ("loop" in cli.kinds()) == is_loop
    assert bool(default_store.query("SELECT 1 FROM spans WHERE name = 'limit'")) == is_loop


@pytest.mark.parametrize(
    ("name", "purpose"),
    [
        ("search_change_log", "searches"),
        ("get_delete_history", "reads"),
        ("update_search_index", "changes"),
        ("log_search", "searches"),
        ("run_query", "searches"),
        ("change_flight", "changes"),
        ("write_todos", "thinks"),
        ("getDiagnostics", "checks"),
        ("run_tests", "runs"),
    ],
)
def test_the_first_verb_says_what_a_tool_does(name, purpose):
    assert tool_purposes.of_name(name) == purpose
