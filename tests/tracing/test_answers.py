"""What counts as a chat's answer, and which calls belong together without decorators."""

import dataclasses
import json

import openai
import pydantic
import pytest

import otel_agent
from support.provider import HELLO, Raw

INVOICE = {"name": "Invoice", "input_schema": {"type": "object"}}
FUNCTION = {"type": "function", "function": {"name": "Invoice"}}


@dataclasses.dataclass
class Ticket:
    team: str
    token: str = dataclasses.field(default="hidden", repr=False)


class Verdict(pydantic.BaseModel):
    approved: bool


@pytest.mark.parametrize(
    ("make_result", "answer"),
    [
        (lambda reply: {"team": "billing"}, '{"team":"billing"}'),
        (lambda reply: Ticket("billing"), '{"team":"billing"}'),
        (lambda reply: [Verdict(approved=True)], '[{"approved":true}]'),
        (lambda reply: {"role": "assistant", "content": "Mine."}, "Mine."),
        (lambda reply: {"messages": [HELLO, {"role": "assistant", "content": "Mine."}]}, "Mine."),
        # These say less than the model did.
        (lambda reply: reply, "The model's."),
        (lambda reply: reply.choices, "The model's."),
        (lambda reply: 0, "The model's."),
        (lambda reply: object(), "The model's."),
    ],
)
def test_the_answer_is_what_the_function_returned(provider, store, make_result, answer):
    provider.reply("The model's.")

    otel_agent.traced_chat(lambda: make_result(provider.ask()))()

    assert store.only_chat().assistant_message == answer


def test_a_forced_tool_call_is_the_answer_at_once(provider, store):
    provider.call_tool("Invoice", {"total": "318.40"})

    provider.anthropic().messages.create(
        model="claude-haiku-4-5",
        max_tokens=200,
        messages=[HELLO],
        tools=[INVOICE],
        tool_choice={"type": "tool", "name": "Invoice"},
    )

    chat = store.only_chat()
    assert chat.status == "ok"
    assert json.loads(chat.assistant_message) == {"total": "318.40"}


def test_a_forced_tool_whose_result_comes_is_no_answer(provider, store):
    provider.call_tool("Invoice", {"total": "318.40"})
    provider.reply("It is paid.")

    asked = provider.ask(tools=[FUNCTION], tool_choice=FUNCTION).choices[0].message
    provider.ask(HELLO, asked, {"role": "tool", "tool_call_id": "call_1", "content": "paid"})

    chat = store.only_chat()
    assert (chat.assistant_message, chat.tool_calls_count) == ("It is paid.", 1)


def test_a_tool_that_the_model_chose_is_no_answer(provider, store):
    provider.call_tool("Invoice", {"total": "318.40"})

    provider.ask(tools=[FUNCTION], tool_choice="auto")
    otel_agent.shutdown()

    assert store.only_chat().assistant_message is None


def test_a_fallback_on_another_provider_is_the_same_request(provider, store):
    provider.fail(429)
    with pytest.raises(openai.RateLimitError):
        provider.ask({"role": "system", "content": "Be brief."}, HELLO)

    in_parts = {"role": "user", "content": [{"type": "text", "text": "hello"}]}
    provider.anthropic().messages.create(
        model="claude-haiku-4-5", max_tokens=200, system="Be brief.", messages=[in_parts]
    )

    chat = store.only_chat()
    assert (chat.status, chat.llm_calls_count) == ("ok", 2)


def test_the_same_words_about_another_picture_are_no_retry(provider, store):
    def describe(url):
        picture = {"type": "image_url", "image_url": {"url": url}}
        provider.ask({"role": "user", "content": [{"type": "text", "text": "Describe"}, picture]})

    provider.fail(500)
    with pytest.raises(openai.InternalServerError):
        describe("data:image/png;base64,AAAA")
    describe("data:image/png;base64,BBBB")

    assert [chat.status for chat in store.chats()] == ["error", "ok"]


def test_an_embedding_of_the_question_belongs_to_the_call_that_answers_it(provider, store):
    def embed(text):
        vectors = {"data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": 5}}
        provider.script.append(Raw([json.dumps(vectors).encode()]))
        provider.openai().embeddings.create(model="text-embedding-3-small", input=text)

    embed("A page of the handbook.")
    provider.ask("Something else entirely.")
    embed("When is my refund due?")
    provider.ask("Context: five days.\nQuestion: When is my refund due?")

    *_, chat = chats = store.chats()
    assert len(chats) == 3
    assert (chat.user_message, chat.assistant_message) == ("When is my refund due?", "ok")
    assert chat.llm_calls_count == 2


@dataclasses.dataclass
class Hit:
    text: str
    score: float
    url: str


@pytest.mark.parametrize(
    "found",
    [
        [{"content": "Five days.", "score": 0.8, "source": "refunds.md"}],
        {
            "results": [
                {"text": "Five days.", "similarity": 0.8, "metadata": {"source": "refunds.md"}}
            ]
        },
        [({"page_content": "Five days.", "path": "refunds.md"}, 0.8)],
        [Hit("Five days.", 0.8, "refunds.md")],
    ],
)
def test_a_tool_that_retrieves(store, found):
    @otel_agent.traced_tool(retrieval=True)
    def search(query, limit=3):
        return found

    with otel_agent.chat("desk"):
        assert search("refund") is found

    (step,) = store.query("SELECT * FROM spans")
    assert (step.kind, step.name) == ("retrieval", "search")
    assert step.parent_span_id == store.only_tool().span_id
    assert json.loads(step.attributes_json) == {
        "gen_ai.retrieval.query.text": "refund",
        "gen_ai.retrieval.documents": [
            {"score": 0.8, "source": "refunds.md", "content": "Five days."}
        ],
    }
