"""Agents that write their actions as text and get the results as user messages, and people, who do neither."""

import contextlib
import json
import random

import pytest

import otel_agent
from otel_agent import LimitExceeded, Limits
from otel_agent.rules import actions, frames, steps, tool_results
from support import cli
from support.agent import Agent, TextAgent
from support.both_ways import store, summary, way  # noqa: F401
from support.provider import Raw
from support.replies import Reply

RUNS_COMMANDS = "Reply with one command in a ```bash block. I will run it and send you the output."
CODING_HELP = "You are a coding assistant. Put code in ```python blocks."


# These need our decorators or limits, or what no other library's span tells.
only_at_the_wire = pytest.mark.parametrize("way", ["wire"], indirect=True)


def start(way, limits):
    """Start recording. Limits can only be kept at the wire."""
    if way == "wire":
        otel_agent.init(limits=limits)


def rows(store):
    return [
        (t.tool_name, json.loads(t.args_json), json.loads(t.result_json)) for t in store.tools()
    ]


# The system prompt, a reply, what the program sends back, and the row that this makes
STYLES = {
    "a shell": (
        RUNS_COMMANDS,
        "Look.\n```sh\nls\n```",
        "a.py",
        ("bash", {"command": "ls"}, "a.py"),
    ),
    "a block with no language": (
        "Put one command in ``` marks, and then wait for a response from the shell.",
        "DISCUSSION\nLook.\n```\nopen a.py\n```",
        "[File: a.py]\nbash-$",
        ("action", {"input": "open a.py"}, "[File: a.py]\nbash-$"),
    ),
    "code amid prose": (
        "Suggest Python code for the user to execute.",
        "```python\nprint(2)\n```\nRun this, and I will check what it prints before we go on.",
        "exitcode: 0 (execution succeeded)\nCode output: 2",
        ("python", {"code": "print(2)"}, "exitcode: 0 (execution succeeded)\nCode output: 2"),
    ),
    "SQL": (
        "",
        "```SQL\nSELECT 1\n```",
        "Observation: [(1,)]",
        ("sql", {"query": "SELECT 1"}, "[(1,)]"),
    ),
    "ReAct": (
        "",
        'Thought: look it up.\nAction: search\nAction Input: {"q": "Oslo"}',
        "Observation: a city",
        ("search", {"q": "Oslo"}, "a city"),
    ),
    "ReAct on one line": (
        "",
        "Thought: add.\n**Action:** calculate: 4 + 7\nPAUSE",
        "Observation: 11",
        ("calculate", {"input": "4 + 7"}, "11"),
    ),
    "JSON": (
        "",
        '{"thought": "look", "tool": "grep", "args": {"q": "x"}}',
        "Result of grep: a.py",
        ("grep", {"q": "x"}, "a.py"),
    ),
    "JSON in a block": (
        "",
        'Next:\n```json\n{"action": "open", "path": "a.py", "reasoning": "why not"}\n```',
        '{"output": "x = 1"}',
        ("open", {"path": "a.py"}, '{"output": "x = 1"}'),
    ),
    "JSON keyed by the tool": (
        "",
        '{"memory": "", "action": [{"click": {"index": 4}}]}',
        "Action result: clicked",
        ("click", {"index": 4}, "clicked"),
    ),
    "JSON in a tag": (
        "",
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>',
        "<tool_response>rain</tool_response>",
        ("weather", {"city": "Oslo"}, "<tool_response>rain</tool_response>"),
    ),
    "a tag for each tool": (
        "Use <read_file>. You will receive the result of that tool.",
        "<thinking>Read it.</thinking>\n<read_file>\n<path>a.py</path>\n</read_file>",
        "[read_file for 'a.py'] Result:\nx = 1",
        ("read_file", {"path": "a.py"}, "x = 1"),
    ),
    "a tag that a stop sequence cut": (
        "",
        "Run it.\n<function=execute_bash>\n<parameter=command>ls</parameter>\n",
        "EXECUTION RESULT of [execute_bash]:\na.py",
        ("execute_bash", {"command": "ls"}, "a.py"),
    ),
    "a tag that the prompt only shows": (
        "",
        "<list_files>\n<path>.</path>\n</list_files>",
        "[list_files for '.'] Result:\na.py\n<environment_details>\nIt is 09:00\n</environment_details>",
        ("list_files", {"path": "."}, "a.py"),
    ),
    "a prompt that asks for one action": (
        "In each turn, take exactly one of the three actions.",
        "Think: count.\nAct: bash\n```bash\nls | wc -l\n```",
        "The output of the OS:\n\n4",
        ("bash", {"command": "ls | wc -l"}, "4"),
    ),
    "a call": (
        "Shop for me. After each action you will get an observation.",
        "That one is cheap.\nclick[Buy Now]",
        "Observation:\nThank you",
        ("click", {"input": "Buy Now"}, "Thank you"),
    ),
    "a form that nobody knows": (
        "You interact with a household.",
        "@@ go to desk 1 @@",
        "Observation: You see a lamp.",
        ("action", {"input": "@@ go to desk 1 @@"}, "You see a lamp."),
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_one_task_is_one_chat_with_a_row_for_each_action(provider, store, style):
    system, reply, result, row = STYLES[style]

    agent = (
        TextAgent(provider, system=system).user("the task").step(reply, result).step(reply, result)
    )
    agent.answer("It is done.").user("another task").answer()

    assert summary(store) == [("the task", 3, 2), ("another task", 1, 0)]
    assert rows(store) == [row, row]
    assert [tool.inferred for tool in store.tools()] == [1, 1]
    assert [(chat.status, chat.assistant_message) for chat in store.chats()] == [
        ("ok", "It is done."),
        ("ok", "Done."),
    ]


@pytest.mark.parametrize("style", STYLES)
def test_a_runaway_is_stopped_and_named(provider, default_store, style):
    system, reply, result, (name, *_) = STYLES[style]
    otel_agent.init(limits=Limits(max_repeats=3))
    agent = TextAgent(provider, system=system).user("the task")

    with pytest.raises(LimitExceeded):
        for _ in range(9):
            agent.step(reply, result)
    with pytest.raises(LimitExceeded):  # a program that tries again gets no new budget
        agent.user("Observation: the model failed").answer()

    assert len(provider.requests) == 4
    assert default_store.only_chat().status == "limited"
    assert (
        f"{name} ran 4 times with the same arguments and the same result ($0.00130"
        in cli.findings()[0]["message"]
    )


@only_at_the_wire
def test_the_chat_runs_while_its_action_does(provider, store, clock):
    agent = TextAgent(provider, system=RUNS_COMMANDS).user("build it").answer("```bash\nmake\n```")
    assert store.only_chat().status == "running"
    clock.wait(2)
    agent.user("built").answer()

    assert store.only_chat().status == "ok"
    assert store.only_tool().latency_ms == 2000


@pytest.mark.parametrize("suffix", ["", "\nRemember to be brief."])
@pytest.mark.parametrize("api", ["completions", "chat"])
def test_one_growing_prompt(provider, store, api, suffix):
    client, prompt = (
        provider.openai(),
        "Use Thought, Action and Observation steps.\nQuestion: who?\nThought:",
    )
    for number, page in enumerate(["Oslo", "Bergen", None], 1):
        reply = f" Look.\nAction {number}: Search[{page}]" if page else " So.\nFinal Answer: Ada"
        if api == "chat":
            provider.reply(reply)
            provider.ask(prompt + suffix, stop=["\nObservation"])
        else:
            provider.script.append(
                Raw(
                    [
                        json.dumps(
                            {"model": "gpt-5", "choices": [{"index": 0, "text": reply}]}
                        ).encode()
                    ]
                )
            )
            client.completions.create(model="gpt-5", prompt=prompt + suffix, stop=["\nObservation"])
        prompt += f"{reply}\nObservation {number}: about {page}\nThought:"

    assert store.only_chat().status == "ok"
    assert store.only_chat().llm_calls_count == 3
    assert rows(store) == [
        ("Search", {"input": page}, f"about {page}") for page in ("Oslo", "Bergen")
    ]


def test_a_growing_prompt_whose_first_replies_are_rejected(provider, store):
    prompt = "Use Thought, Action and Observation steps.\nQuestion: who?\n"
    for _ in range(3):
        provider.reply("hmm let me think")
        provider.ask(prompt)
        prompt += (
            "hmm let me think\nInvalid format: your reply must contain an Action. Try again.\n"
        )

    assert store.only_chat().llm_calls_count == 3
    assert rows(store) == []


def test_a_thought_and_its_action_in_separate_calls(provider, store):
    prompt = "Interleave Thought, Action, Observation steps.\nQuestion: who?"
    for cue, reply in [
        ("\nThought 1:", "I must search."),
        ("\nAction 1:", "Search[Oslo]"),
        ("\nObservation 1: a city\nThought 2:", "I know."),
        ("\nAction 2:", "Finish[Ada]"),
    ]:
        provider.reply(reply)
        provider.ask(prompt := prompt + cue, stop="\n")
        prompt += f" {reply}"

    assert store.only_chat().status == "ok"
    assert store.only_chat().llm_calls_count == 4
    assert rows(store) == [("Search", {"input": "Oslo"}, "a city")]


def test_results_that_are_written_into_the_models_own_message(provider, store):
    said = ""
    for city in ("Oslo", "Bergen", ""):
        provider.reply(
            reply := f"Action: weather\nAction Input: {city}" if city else "Final Answer: wet"
        )
        provider.ask("Where is it dry", *[{"role": "assistant", "content": said}] * bool(said))
        said += f"{reply}\nObservation: rain in {city}\n"

    assert summary(store) == [("Where is it dry", 3, 2)]


@pytest.mark.parametrize("keeps_the_task", [True, False])
def test_a_sliding_window(provider, store, keeps_the_task):
    agent = TextAgent(provider, system=RUNS_COMMANDS).user("the task")
    for number in range(8):
        agent.shell(f"cat {number}.py", f"x = {number}")
        del agent.messages[1 + keeps_the_task : -4]
    agent.answer()

    assert summary(store) == [("the task", 9, 8)]
    assert cli.kinds() == ([] if keeps_the_task else ["context_truncated"])
    assert cli.kinds("--all") == ["context_truncated"]


def test_tool_calls_whose_results_come_back_as_text(provider, store):
    provider.call_tool("weather", {"city": "Oslo"})
    provider.ask("the task")
    echo = {"role": "assistant", "content": "Calling tools:\n[{'name': 'weather'}]"}
    provider.ask("the task", echo, "Observation:\nrain")

    assert summary(store) == [("the task", 2, 1)]
    assert rows(store) == [("weather", {"city": "Oslo"}, "rain")]
    assert store.only_tool().tool_call_id == "call_1"


@only_at_the_wire
def test_a_conversation_that_the_provider_keeps(provider, store):
    provider.reply("Action: clock\nAction Input: {}")
    create = provider.openai().responses.create
    create(
        model="gpt-5",
        input="Observation: noon",
        previous_response_id=create(model="gpt-5", input="when").id,
    )

    assert summary(store) == [("when", 2, 1)]
    assert rows(store) == [("clock", {}, "noon")]


def test_many_agents_interleaved(provider, store):
    rng = random.Random(1)
    agents = {
        number: TextAgent(provider, system=RUNS_COMMANDS).user(f"task {number}")
        for number in range(80)
    }
    for number in rng.sample([*agents] * 3, 240):
        agents[number].shell("pwd", f"/{number}/{len(agents[number].messages)}")

    assert sorted(summary(store)) == sorted((f"task {number}", 3, 2) for number in range(80))
    tasks = {chat.span_id: chat.user_message.split()[1] for chat in store.chats()}
    assert all(f"/{tasks[tool.parent_span_id]}/" in tool.result_json for tool in store.tools())


def test_a_retry_adds_no_second_row(provider, store, way):
    agent = TextAgent(provider, system=RUNS_COMMANDS).user("the task").shell("ls", "a.py")
    agent.client = provider.openai(max_retries=1)
    provider.fail(500)
    agent.answer()

    calls = 3 if way == "wire" else 2  # another library does not see the SDK's retries
    assert summary(store) == [("the task", calls, 1)]


@pytest.mark.parametrize("declared", [False, True])
@only_at_the_wire
def test_a_measured_tool_has_one_row(provider, store, declared):
    run = otel_agent.traced_tool(name="run")(lambda command: "a.py")
    with otel_agent.chat() if declared else contextlib.nullcontext():
        TextAgent(provider, system=RUNS_COMMANDS).user("the task").answer("```bash\nls\n```").user(
            run("ls")
        ).answer()

    assert summary(store) == [("the task", 2, 1)]
    assert store.only_tool().inferred == 0


@only_at_the_wire
def test_in_a_declared_chat_no_evidence_is_needed(provider, store):
    with otel_agent.chat():
        TextAgent(provider, system="").user("the task").step("```bash\nls\n```", "a.py").answer()

    assert summary(store) == [("the task", 2, 1)]
    assert rows(store) == [("bash", {"command": "ls"}, "a.py")]


@only_at_the_wire
def test_a_declared_chat_that_repeats_itself_in_an_unknown_form_is_stopped(provider, store):
    agent = TextAgent(provider, system="").user("the task")
    with pytest.raises(LimitExceeded), otel_agent.chat(limits=Limits(max_repeats=3)):
        for _ in range(9):
            agent.step("go north", "A wall blocks the way.")

    assert len(provider.requests) == 4
    assert store.tools() == []
    assert cli.findings()[0]["evidence"] == ["go north -> A wall blocks the way."]


def test_an_agent_that_looks_like_a_person_has_its_loop_found_all_the_same(provider, store):
    agent = TextAgent(provider, system="").user("the task")
    for _ in range(5):
        agent.step("go north", "A wall blocks the way.")

    (finding,) = cli.findings()
    assert len(store.chats()) == 5
    assert (
        "the model repeated its replies 4 times, and got the same answers ($0.00130, 80%"
        in finding["message"]
    )


@pytest.mark.parametrize("resends_the_reply", [True, False])
def test_replies_that_are_rejected_for_their_format(provider, default_store, resends_the_reply):
    otel_agent.init(limits=Limits(max_repeats=3))
    agent = TextAgent(provider, system=RUNS_COMMANDS).user("the task")

    with pytest.raises(LimitExceeded):
        for number in range(9):
            agent.answer(f"I would look at file {number}.")
            agent.messages[-1:] *= resends_the_reply
            agent.user("Your reply must contain exactly one code block.")

    assert summary(default_store) == [("the task", 4, 0)]
    assert (
        "the program rejected the model's reply 3 times, for its format"
        in cli.findings()[0]["message"]
    )


@pytest.mark.parametrize("style", STYLES)
def test_a_loop_is_named(provider, store, style):
    system, reply, result, (name, *_) = STYLES[style]
    agent = TextAgent(provider, system=system).user("the task")
    for _ in range(4):
        agent.step(reply, result)
    agent.answer()

    assert f"{name} ran 4 times with the same arguments" in cli.findings()[0]["message"]


@pytest.mark.parametrize("resends_the_reply", [True, False])
def test_rejected_replies_stay_in_their_chat(provider, store, resends_the_reply):
    agent = TextAgent(provider, system=RUNS_COMMANDS).user("the task")
    for number in range(3):
        agent.answer(f"I would look at file {number}.")
        if not resends_the_reply:
            agent.messages.pop()
        agent.user("Your reply must contain exactly one code block.")
    agent.answer()

    assert summary(store) == [("the task", 4, 0)]


def test_twin_agents_that_say_the_same_stay_apart(provider, store):
    twins = [TextAgent(provider, system=RUNS_COMMANDS).user("the task") for _ in range(2)]
    for step in range(3):
        for agent in twins:
            agent.shell(f"cat {step}.py", f"x = {step}")

    assert summary(store) == [("the task", 3, 2)] * 2


def test_a_program_that_adds_the_same_words_to_each_result(provider, store):
    agent = Agent(provider).user("the task")
    for step in range(4):
        agent.use("grep", {"step": step}, "found").user("Continue.")
    agent.answer()

    # The first nudge cannot be told from a person who cuts in.
    assert [chat.llm_calls_count for chat in store.chats()] == [1, 4]


CODE = "Try this:\n```python\nprint(total)\n```"
TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1\nNameError: total'


@pytest.mark.parametrize(
    "system", ["", CODING_HELP, "You interact with a developer. Use code blocks."]
)
@pytest.mark.parametrize(
    ("reply", "typed"),
    [
        (CODE, "Now make it faster"),
        (CODE, "continue"),
        (CODE, TRACEBACK),
        (CODE, "Error: total is not defined"),
        (CODE, "Output:\n41"),
        (CODE, f"I ran it and this is the output:\n{TRACEBACK}"),
        (CODE, "exit code 1"),
        (CODE, "```python\nprint(sum)\n```\nThat is invalid JSON output"),
        ("Run:\n```bash\npip install foo\n```", "bash: pip: command not found"),
        (CODE, "wrong format, I want ISO"),
        (CODE, '{"result": "denied"}'),
        (CODE, "<Error><Code>AccessDenied</Code></Error>"),
        ("The story goes on.", "continue"),
        ("Minutes of the meeting\nAction: Ada sends the draft", "Add a second item"),
        ('{"action": "book_flight", "parameters": {"to": "Oslo"}}', "And a hotel"),
        ("<poem>Roses are red</poem>", "Another"),
    ],
)
def test_people_are_not_programs(provider, default_store, way, system, reply, typed):
    start(way, Limits(max_repeats=1, max_llm_calls=1, max_tool_calls=0))
    person = TextAgent(provider, system=system).user(
        "Why does this fail when I execute it? It will be run by cron.\n```python\nx\n```"
    )

    for _ in range(6):
        person.step(reply, typed)

    assert [(c.status, c.llm_calls_count, c.tool_calls_count) for c in default_store.chats()] == [
        ("ok", 1, 0)
    ] * 6


def test_questions_that_come_with_search_results(provider, store):
    person = TextAgent(
        provider, system="Answer from what you find. You will be given the results of a search."
    )
    for number in range(3):
        person.user(f"<search_results>page {number}</search_results>\nQuestion {number}").answer(
            "So it is."
        )
    assert [chat.tool_calls_count for chat in store.chats()] == [0, 0, 0]


@pytest.mark.parametrize(
    "result",
    [
        "No results for 'oslo': try again",
        "Output voltage: 5V",
        "Step 1 of 3: mix\nStep 2 of 3",
        "Result: 4",
    ],
)
def test_only_the_frame_is_taken_off_a_result(result):
    assert frames.without_frame(f"Step 7 of 20\nObservation: {result}") == result


def test_typing_continue_is_no_loop(provider, store):
    person = TextAgent(provider).user("tell a story")
    for _ in range(6):
        person.step("And so on.", "continue")
    assert cli.findings() == []


def test_a_person_who_answers_in_place_of_the_program(provider, store):
    agent = TextAgent(provider, system=RUNS_COMMANDS).user("clean up").shell("ls", "a.py")
    agent.step("```bash\nrm a.py\n```", "No, please keep my file").answer()

    assert summary(store) == [("clean up", 2, 1), ("No, please keep my file", 1, 0)]
    assert [chat.status for chat in store.chats()] == ["ok", "ok"]


def test_a_transcript_of_a_person_in_one_prompt(provider, store):
    provider.model, prompt = lambda _: Reply(CODE), "A talk.\nHuman: help\nAI:"
    for _ in range(3):
        provider.ask(prompt, stop=["\nHuman:"])
        prompt += f" {CODE}\nHuman: Output: 41\nAI:"

    assert [chat.tool_calls_count for chat in store.chats()] == [0, 0, 0]


@pytest.mark.parametrize(
    ("reply", "result", "success"),
    [
        ("```bash\npytest\n```", "<returncode>1</returncode>\n<output>1 failed</output>", 0),
        ("```bash\npytest\n```", "Output: 1 failed\n[Command finished with exit code 2]", 0),
        ("```bash\npytest\n```", '{"returncode": 1, "output": "1 failed"}', 0),
        ("```bash\nfoo\n```", "Output: bash: line 1: foo: command not found", 0),
        ("```python\nx\n```", f"Observation: starting\n{TRACEBACK}", 0),
        (
            "```python\nx\n```",
            "Call id: call_2\nObservation:\nstarting\nCall id: call_2\nError:\nno x",
            0,
        ),
        ("Action: fetch\nAction Input: a", "Observation: Error: 404", 0),
        (
            "```bash\npython a.py\n```",
            f"<returncode>0</returncode>\n<output>{TRACEBACK}</output>",
            1,
        ),
        (
            "Action: read_file\nAction Input: a",
            "Observation: def error():\n    raise ValueError('Error: no')",
            1,
        ),
        ("Action: read_file\nAction Input: a", f"Observation: The log:\n{TRACEBACK}", 1),
        (
            "Action: search\nAction Input: a",
            "Observation: Error correction is a field of study.",
            1,
        ),
        (
            "Action: ask_docs\nAction Input: a",
            "Observation: Exit code 137 means that it was killed",
            1,
        ),
        ("```bash\ncat ci.log\n```", f"Output: step 1\n{TRACEBACK}", None),
        ("```bash\nls\n```", "Output: errors.py", None),
        ("@@ look @@", "Observation: a lamp", None),
    ],
)
def test_whether_it_failed(provider, store, reply, result, success):
    with otel_agent.chat():
        TextAgent(provider, system=RUNS_COMMANDS).user("the task").step(reply, result).answer()
    assert store.only_tool().success == success


def test_counters_in_the_frame_do_not_hide_a_loop(provider, store):
    agent = TextAgent(provider).user("the task")
    for number in range(3):
        agent.step(
            "Action: status\nAction Input: {}",
            f"Call id: c{number}\nObservation: idle\n{9 - number} steps left",
        )
    agent.answer()

    assert cli.findings()[0]["evidence"] == ["status({}) -> idle"]


def test_any_text_can_be_read():
    pieces = [
        *'`<>{}[]():"\n =',
        "```",
        "```bash\n",
        "Action:",
        "Action Input:",
        "<tool_call>",
        "</tool_call>",
        "x",
    ]
    pieces += [
        '"name"',
        '"args"',
        '"action"',
        "Observation:",
        "<code>",
        "exit code 1",
        "Error",
        "\x00",
        "\ud83d",
    ]
    rng, found = random.Random(1), 0
    for _ in range(5000):
        text, other = ("".join(rng.choices(pieces, k=rng.randrange(12))) for _ in range(2))
        if action := actions.read(text):
            found += 1
            assert action.name
            assert type(action.arguments) is dict
            assert action.text in text
        assert len(frames.without_frame(other)) <= len(other)
        assert tool_results.has_failed("bash", {"command": text}, other) in (True, False, None)
        reading = steps.read(
            steps.Reply(text),
            steps.FollowUp([other], True),
            steps.Prompt("", ""),
            None,
            is_declared=True,
        )
        assert reading is not None
    assert found > 500
