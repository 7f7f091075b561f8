import asyncio
import dataclasses
import functools
import inspect
import json
import random

import pytest

import otel_agent
from otel_agent import traced_chat, traced_tool
from support.processes import BIN, run, script
from support.provider import HELLO


@traced_tool
def grep(pattern, path="."):
    return [f"{path}: {pattern}"]


async def collect(generator):
    return [item async for item in generator]


def function(message: str, loud: bool = False) -> str:
    """Its own words."""
    grep(message)
    return "the answer"


async def coroutine(message: str, loud: bool = False) -> str:
    await asyncio.sleep(0)
    return function(message)


def generator(message: str, loud: bool = False):
    yield "the "
    yield function(message)[4:]


async def async_generator(message: str, loud: bool = False):
    yield "the "
    yield (await coroutine(message))[4:]


KINDS = [
    (function, str),
    (coroutine, asyncio.run),
    (generator, "".join),
    (async_generator, lambda items: "".join(asyncio.run(collect(items)))),
]


@pytest.mark.parametrize(("original", "finish"), KINDS)
def test_each_kind_of_function_is_a_chat(store, original, finish):
    assert finish(traced_chat(original)("a question")) == "the answer"

    chat, tool = store.only_chat(), store.only_tool()
    assert chat.helper_name == original.__name__
    assert chat.user_message == "a question"
    assert chat.assistant_message == "the answer"
    assert chat.status == "ok"
    assert chat.success == 1
    assert chat.tool_calls_count == 1
    assert chat.tools_used_json == '["grep"]'
    assert tool.trace_id == chat.trace_id
    assert tool.parent_span_id == chat.span_id
    assert tool.session_id == chat.session_id
    assert tool.args_json == '{"pattern":"a question"}'
    assert tool.result_json == '[".: a question"]'
    assert tool.success == 1
    assert tool.inferred == 0
    assert tool.helper_name == original.__name__


@pytest.mark.parametrize(("original", "finish"), KINDS)
def test_each_kind_of_function_is_a_tool(store, original, finish):
    assert finish(traced_tool(name="lookup")(original)("x", loud=True)) == "the answer"

    tool = store.tools()[0]
    assert tool.tool_name == "lookup"
    assert json.loads(tool.args_json) == {"message": "x", "loud": True}
    assert "".join(json.loads(tool.result_json)) == "the answer"


@pytest.mark.parametrize(
    "decorator", [traced_chat, traced_tool, traced_chat(helper="h"), traced_tool(name="n")]
)
@pytest.mark.parametrize(("original", "finish"), KINDS)
def test_with_recording_off_they_are_the_same_function(tmp_path, decorator, original, finish):
    decorated = decorator(original)

    assert finish(decorated("x")) == "the answer"
    assert inspect.signature(decorated) == inspect.signature(original)
    assert decorated.__name__ == original.__name__
    assert decorated.__doc__ == original.__doc__
    for is_kind in (
        inspect.iscoroutinefunction,
        inspect.isgeneratorfunction,
        inspect.isasyncgenfunction,
    ):
        assert is_kind(decorated) == is_kind(original)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_static_types_are_kept():
    program = script("""
        from otel_agent import traced_chat, traced_tool
        @traced_chat(helper="h")
        async def ask(message: str) -> int: return 1
        @traced_tool
        def grep(pattern: str, *, limit: int = 1) -> list[str]: return []
        reveal_type(ask)
        reveal_type(grep)
    """)
    output = (
        run(BIN / "mypy", "--strict", program)
        .stdout.replace("builtins.", "")
        .replace("typing.", "")
    )
    assert "(message: str) -> Coroutine[Any, Any, int]" in output
    assert "(pattern: str, *, limit: int =) -> list[str]" in output


def test_methods(store):
    class Agent:
        @traced_chat
        def ask(self, anything):
            return self.on_class(1) + self.on_nothing(2)

        @traced_tool
        @classmethod
        def on_class(cls, n):
            return cls.__name__

        @traced_tool
        @staticmethod
        def on_nothing(n):
            return "!"

    assert Agent().ask("hi") == "Agent!"
    assert store.only_chat().user_message == "hi"
    assert [(t.tool_name, t.args_json) for t in store.tools()] == [
        ("on_class", '{"n":1}'),
        ("on_nothing", '{"n":2}'),
    ]


def test_an_async_function_under_a_plain_decorator(store):
    wrapped = functools.wraps(coroutine)(lambda *args: coroutine(*args))
    assert asyncio.run(traced_chat(wrapped)("x")) == "the answer"
    assert store.only_chat().assistant_message == "the answer"
    assert store.only_chat().tool_calls_count == 1


@pytest.mark.parametrize(("original", "finish"), KINDS[2:])
def test_a_chat_that_returns_a_generator_lasts_as_long_as_it(store, original, finish):
    ask = traced_chat(lambda message: original(message))

    assert finish(ask("read")) == "the answer"
    ask("dropped")

    chats = [(c.status, c.assistant_message, c.tool_calls_count) for c in store.chats()]
    assert chats == [("ok", "the answer", 1), ("ok", None, 0)]


def test_blocks_work_as_decorators_too(store):
    assert (
        asyncio.run(otel_agent.session("s")(otel_agent.chat("h")(coroutine))("x")) == "the answer"
    )
    assert store.only_chat().session_id == "s"
    assert store.only_chat().tool_calls_count == 1


def test_an_exception_that_is_frozen_and_falsy(store):
    @dataclasses.dataclass(frozen=True)
    class Odd(Exception):
        def __bool__(self):
            return False

    @traced_tool
    async def broken():
        raise Odd

    async def main():
        try:
            with otel_agent.session("s"), otel_agent.chat(), otel_agent.phase("p"):
                await broken()
        except Odd:
            return "caught"

    assert asyncio.run(main()) == "caught"
    assert store.only_chat().status == "error"
    assert store.only_tool().success == 0


def test_a_name_given_by_position_is_explained():
    with pytest.raises(TypeError, match=r"@traced_chat\(helper=\.\.\.\)"):
        traced_chat("developer")


@pytest.mark.parametrize(
    ("arguments", "user_message"),
    [
        ({"user_id": "u1", "question": "asked"}, "asked"),
        ({"topic": "asked", "model": "gpt-5"}, "asked"),
        ({"user_id": "u1"}, "newest"),
        ({"style": "terse", "topic": "cats"}, "newest"),
        ({"style": "terse", "messages": []}, "newest"),
    ],
)
def test_the_user_message_is_the_obvious_argument_else_the_newest_sent(
    provider, store, arguments, user_message
):
    system = {"role": "system", "content": "rules " * 50_000}
    provider.reply("from the model")

    traced_chat(
        lambda **_: provider.ask(system, "old", {"role": "assistant", "content": "a"}, "newest")
    )(**arguments)

    chat = store.only_chat()
    assert chat.user_message == user_message
    assert chat.assistant_message == "from the model"
    assert chat.system_message == system["content"]


def test_anthropic_tool_results_are_not_user_messages(provider, store):
    use = {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "t", "name": "grep", "input": {}}],
    }
    result = {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": "t", "content": "found"}],
    }
    system = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]

    with otel_agent.chat():
        provider.anthropic().messages.create(
            model="claude-x", max_tokens=1, system=system, messages=[HELLO, use, result]
        )

    assert store.only_chat().user_message == "hello"
    assert store.only_chat().system_message == "one\n\ntwo"


def test_exceptions_pass_through_as_themselves(store):
    error = KeyError("lost")

    @traced_tool
    def broken():
        raise error

    with pytest.raises(KeyError) as caught:
        traced_chat(broken)()

    assert caught.value is error
    chat, tool = store.only_chat(), store.only_tool()
    assert chat.status == "error"
    assert chat.success == 0
    assert chat.error == "KeyError: 'lost'"
    assert tool.success == 0
    assert tool.error == "KeyError: 'lost'"
    assert tool.result_json is None


def test_a_tool_that_reports_failure(store):
    traced_tool(lambda: {"success": False, "error": "no such file"})()
    assert store.only_tool().success == 0
    assert store.only_tool().error == "no such file"


def test_a_tool_call_gets_the_id_that_the_model_gave_it(provider, store):
    provider.reply(tools=[("a", "grep", {"pattern": "1"}), ("b", "grep", {"pattern": "2"})])
    with otel_agent.chat():
        provider.ask()
        grep("2"), grep("1"), grep("3")
    assert [tool.tool_call_id for tool in store.tools()] == ["b", "a", None]


def test_send_throw_return_and_close_work_on_generators(store):
    @traced_chat
    def echo():
        try:
            yield (yield "a")
        except ValueError:
            yield "c"
        finally:
            grep("clean-up")
        return 7

    whole, closed = echo(), echo()
    assert [next(whole), whole.send("b"), whole.throw(ValueError())] == ["a", "b", "c"]
    with pytest.raises(StopIteration, match="7"):
        next(whole)
    next(closed)
    closed.close()

    assert [(c.status, c.assistant_message, c.tool_calls_count) for c in store.chats()] == [
        ("ok", "abc", 1),
        ("ok", "a", 1),
    ]


def test_an_async_generator_left_to_the_event_loop_is_closed_once(store, caplog):
    @traced_chat
    async def ask():
        try:
            yield (yield "a")
        finally:
            await asyncio.sleep(0)
            grep("clean-up")

    async def main():
        assert [await anext(kept), await kept.asend("b")] == ["a", "b"]

    kept = ask()
    asyncio.run(main())

    assert store.only_chat().assistant_message == "ab"
    assert store.only_chat().tool_calls_count == 1
    assert caplog.text == ""


def test_a_cancelled_chat_is_interrupted(store):
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(traced_chat(asyncio.sleep)(60), 0.01))
    assert store.only_chat().status == "interrupted"
    assert store.only_chat().success == 0


@pytest.mark.parametrize("own_provider", [False, True])
def test_a_seeded_program_keeps_its_sequence_and_every_run(
    default_store, application, own_provider
):
    otel_agent.init(tracer_provider=application if own_provider else None)
    for _ in range(2):
        random.seed(1)
        assert traced_chat(random.random)() == random.Random(1).random()
    assert len(default_store.chats()) == 2
