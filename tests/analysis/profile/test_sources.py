"""`otel-agent profile` divides a bill among its sources."""

import base64
import json
import random

import pytest

import otel_agent
from support import cli, otlp
from support.agent import Agent, TextAgent
from support.metered import ClaudeAgent, tool, words

GPT_5_INPUT = 1.25e-6
SONNET_INPUT = 3e-6


def sources(*arguments):
    """Return the tokens and the cost of each source, after checking that they make up the bill."""
    found = cli.data("profile", *arguments)
    costs = [source["cost_usd"] or 0 for source in found["sources"]]
    assert sum(costs) == pytest.approx(found["cost_usd"] or 0, abs=1e-11)
    assert min(costs, default=0) >= 0
    return {
        (one["kind"], one["name"]): (one["tokens"], one["cost_usd"]) for one in found["sources"]
    }


def tokens(*arguments):
    return {source: figures[0] for source, figures in sources(*arguments).items()}


def test_each_result_has_the_size_that_the_usage_shows(agent):
    agent.user("why does it fail")
    agent.use("run_tests", {}, words(3000), input=30, output=10)
    agent.use("read_file", {}, words(300), input=30 + 14 + 4000, output=6)
    agent.answer(input=4044 + 10 + 200, output=50, thoughts=40)

    found = sources()

    assert found["tool_result", "run_tests"] == (8000, pytest.approx(8000 * GPT_5_INPUT))
    assert found["tool_result", "read_file"] == (200, pytest.approx(200 * GPT_5_INPUT))
    assert found["assistant", None][0] == 2 * 14 + 10
    assert found["output", None] == (26, pytest.approx(26 * 10e-6))
    assert found["reasoning", None] == (40, pytest.approx(40 * 10e-6))
    assert found["system", None][0] + found["user", None][0] == 3 * 30
    dearest = cli.data("profile")["messages"][0]
    assert (dearest["name"], dearest["tokens"], dearest["sendings"]) == ("run_tests", 4000, 2)
    assert dearest["call"] == 2


def test_the_cache_serves_the_start_of_a_prompt(provider, store):
    agent = ClaudeAgent(provider, ttl="5m").user(words(1996))
    agent.use("read", words(996)).use("grep", words(496)).answer()

    found = sources()

    # Each is written once at 1.25 times the price, and read afterwards at a tenth.
    assert found["user", None][1] == pytest.approx(2000 * (1.25 + 0.2) * SONNET_INPUT)
    assert found["tool_result", "read"][1] == pytest.approx(1000 * 1.35 * SONNET_INPUT, rel=0.005)
    assert found["tool_result", "grep"][1] == pytest.approx(500 * 1.25 * SONNET_INPUT, rel=0.01)


def test_each_definition_is_a_source_and_each_tool_has_its_own_share(provider, store):
    tools = [tool("read", 996), tool("deploy", 2996), tool("later") | {"defer_loading": True}]
    ClaudeAgent(provider, tools=tools).user("go").use("read", words(996)).answer()

    found = sources()
    by_tool = {group["key"]: group for group in cli.data("usage", "--by", "tool")["groups"]}

    assert found["tool_definitions", "read"][0] == pytest.approx(2000, rel=0.06)
    assert found["tool_definitions", "deploy"][0] == pytest.approx(6000, rel=0.06)
    assert ("tool_definitions", "later") not in found
    own = found["tool_definitions", "read"][1] + found["tool_result", "read"][1]
    assert by_tool["read"]["cost_usd"] == pytest.approx(own)
    assert by_tool["deploy"]["cost_usd"] == pytest.approx(found["tool_definitions", "deploy"][1])
    assert by_tool["deploy"]["tool_calls"] == 0

    seen = cli.data("context")
    assert [one["name"] for one in seen["tool_definitions"]] == ["deploy", "read"]
    assert seen["tool_definitions"][0]["cost_usd"] == pytest.approx(by_tool["deploy"]["cost_usd"])
    assert seen["messages"][-1]["tokens"] == pytest.approx(1000, abs=5)


def test_what_no_message_can_hold_is_unseen_and_stays_out_of_the_rest(agent):
    agent.user("hello")
    agent.use("read", {}, words(1000), input=20_000, output=6)
    agent.answer(input=20_000 + 10 + 1000)

    found = tokens()

    assert found["tool_result", "read"] == 1000
    assert found["unseen", None] == pytest.approx(40_000, abs=50)
    assert found["user", None] < 20


def test_input_that_was_hidden_in_one_call_is_not_carried_on(agent):
    agent.user("hello").answer(input=20, output=2)
    agent.user("search the web").answer(input=9035, output=2)
    agent.user(words(500)).answer(input=545, output=2)

    found = tokens()

    assert found["unseen", None] == pytest.approx(9000, abs=10)
    assert found["user", None] == pytest.approx(540, abs=15)


def test_a_conversation_that_the_provider_keeps_with_its_reasoning(provider, store):
    client = provider.openai()
    provider.call_tool("read", {}, input=10, output=806, thoughts=800)
    provider.script[-1].id = "first"
    client.responses.create(model="gpt-5", input="hello")
    provider.reply(id="second", input=10 + 10 + 800 + 1000, output=2)
    result = {"type": "function_call_output", "call_id": "call_1", "output": words(1000)}
    client.responses.create(model="gpt-5", previous_response_id="first", input=[result])
    provider.reply(id="third", input=1020 + 6 + 300, output=2)
    client.responses.create(model="gpt-5", previous_response_id="second", input=words(300))

    found = tokens()

    assert found["tool_result", "read"] == 2000
    assert found["assistant", None] == 800 + 2 * 10 + 6
    assert found["user", None] == 3 * 10 + 300
    assert ("unseen", None) not in found


def test_an_attachment_has_what_the_text_does_not(provider, store):
    for size, prompt_tokens in ((100, 95), (4000, 1115)):
        url = "data:image/png;base64," + base64.b64encode(b"x" * size).decode()
        parts = [{"type": "text", "text": "What is this?"}]
        parts.append({"type": "image_url", "image_url": {"url": url}})
        provider.reply(input=prompt_tokens)
        provider.ask({"role": "user", "content": parts})

    assert tokens()["attachment", "image/png"] == pytest.approx(1190, abs=10)


def test_the_results_that_a_text_agent_sends_as_user_messages(provider, store):
    agent = TextAgent(provider, system="Act in one bash block.").user("fix it")
    for number in range(3):
        result = f"<returncode>0</returncode>\n<output>\n{words(1000, f'w{number}')}\n</output>"
        reply = f"I will look.\n\n```bash\ncat {number}.py\n```"
        agent.step(reply, result, input=20 + number * 1014, output=10)
    agent.answer(input=20 + 3 * 1014)

    found = tokens()

    assert sum(size for (kind, _), size in found.items() if kind == "tool_result") == 6000
    assert found["user", None] < 60


def test_a_growing_prompt_is_taken_apart(provider, store):
    prompt = f"Use Thought, Action and Observation.\n{words(500)}\nQuestion: who?\nThought:"
    for number in range(3):
        reply = f" I need page {number}.\nAction: search[page {number}]"
        provider.reply(reply, input=520 + number * 1014, output=10)
        provider.ask(prompt, stop=["\nObservation"])
        prompt += f"{reply}\nObservation: {words(1000, f'w{number}')}\nThought:"

    found = tokens()

    assert found["user", None] == 3 * 520
    assert found["tool_result", "search"] == 3000
    assert found["assistant", None] == 3 * 14


def test_a_message_that_is_sent_twice_in_one_request(provider, store):
    provider.reply(input=3000)
    provider.ask(
        {"role": "system", "content": words(1000)}, words(1000, "same"), words(1000, "same")
    )

    assert tokens()["system", None] == pytest.approx(1000, abs=2)


def test_a_failed_call_settles_no_size(agent, provider):
    agent.user("hello").use("read", {}, words(1000), input=20, output=6)
    provider.fail(500)
    with pytest.raises(Exception, match="it failed"):
        agent.client.chat.completions.create(model="gpt-5", messages=agent.messages)
    agent.answer(input=20 + 10 + 1500)

    assert tokens()["tool_result", "read"] == 1500


def test_a_web_search_is_a_fee(provider, store):
    provider.reply(input=10, usage={"server_tool_use": {"web_search_requests": 3}})
    provider.anthropic().messages.create(
        model="claude-sonnet-4-5", max_tokens=9, messages=[{"role": "user", "content": "news?"}]
    )

    assert sources()["fee", "web_search"] == (0, pytest.approx(0.03))


def test_a_stated_cost_is_divided_like_the_listed_one(provider, store):
    provider.reply(input=800, output=100, usage={"cost": 0.004})
    client = provider.openai(base_url="https://openrouter.ai/api/v1")
    client.chat.completions.create(
        model="openai/gpt-5", messages=[{"role": "user", "content": words(800)}]
    )

    assert sources() == {("user", None): (800, 0.002), ("output", None): (100, 0.002)}


def test_unpriced_calls_are_shown_in_tokens(provider, store):
    provider.reply(input=800, output=100)
    provider.ask(words(800), model="unheard-of")

    assert sources() == {("user", None): (800, None), ("output", None): (100, None)}
    assert cli.data("profile")["unpriced_calls"] == 1
    assert "the cost is unknown" in cli.text("profile")


def test_without_content_all_input_is_unseen(provider, default_store):
    otel_agent.init(content=False)
    provider.reply(input=800, output=100)
    provider.ask(words(800))

    assert sources() == {("unseen", None): (800, 0.001), ("output", None): (100, 0.001)}
    what_if = cli.data("profile", "--what-if", "cap-results=5")["what_if"]
    assert what_if["cost_usd"] is None
    assert "not stored" in what_if["reason"]
    assert "No fix could be tried" in cli.text("profile")
    assert cli.data("profile", "--what-if", "model=gpt-5-mini")["what_if"]["cost_usd"] == 0.0004


def test_embeddings_are_the_programs_own_text(provider, store):
    provider.reply(input=1000)
    provider.openai().embeddings.create(model="text-embedding-3-small", input="hello")

    assert sources() == {("user", None): (1000, 0.00002)}


@pytest.mark.both_stores
def test_received_spans_that_have_messages(site, default_store):
    question = {"role": "user", "parts": [{"type": "text", "content": "hello"}]}
    asks = {"role": "assistant", "parts": [{"type": "tool_call", "id": "c", "name": "read"}]}
    response = {"type": "tool_call_response", "id": "c", "response": words(1000)}

    def call(messages, prompt_tokens):
        return {
            "gen_ai.operation.name": "chat",
            "gen_ai.request.model": "gpt-5",
            "gen_ai.input.messages": json.dumps(messages),
            "gen_ai.output.messages": json.dumps([asks]),
            "gen_ai.usage.input_tokens": prompt_tokens,
            "gen_ai.usage.output_tokens": 6,
        }

    second = call([question, asks, {"role": "tool", "parts": [response]}], 1510)
    otlp.send(site, otlp.span(1, call([question], 500)), otlp.span(2, second))

    found = tokens()

    assert found["tool_result", "read"] == 1000
    assert found["unseen", None] == pytest.approx(990, abs=5)  # the definitions were not sent


@pytest.mark.parametrize("seed", range(5))
def test_the_parts_add_up_whatever_the_usage(provider, store, seed):
    chance = random.Random(seed)
    agent = Agent(provider).user("go")
    for _ in range(25):
        prompt_tokens = chance.choice([0, 1, 50, 3000, 250_000])
        cached = chance.randint(0, prompt_tokens)
        output = chance.randrange(500)
        agent.options["model"] = chance.choice(["gpt-5", "gpt-5.4", "gpt-4o-mini", "unheard-of"])
        usage = {"input": prompt_tokens, "cached": cached, "output": output}
        usage["thoughts"] = chance.randint(0, output)
        agent.use(chance.choice("abc"), {}, words(chance.randrange(2000)), **usage)
        if chance.random() < 0.2:
            del agent.messages[2 : chance.randrange(2, len(agent.messages), 2)]

    assert sum(tokens().values()) == cli.data("info")["total_tokens"]
    profile = cli.data("profile")
    assert profile["cost_usd"] == cli.data("info")["cost_usd"]
    unchanged = cli.data("profile", "--what-if", "cap-results=999999,keep-results=99")["what_if"]
    assert unchanged["cost_usd"] == pytest.approx(profile["cost_usd"])
    for change in ("cache=1h", "cap-results=9", "keep-results=0", "compact-at=900"):
        assert cli.data("profile", "--what-if", change)["what_if"]["cost_usd"] > 0


def test_recorded_text_cannot_act_on_the_terminal(agent):
    agent.user("go").use("re\x1b[2Jad", {}, "\x1b]0;owned\x07" + words(2000), input=20)
    agent.answer(input=2050)

    assert "\x1b" not in cli.text("profile", "--all")
