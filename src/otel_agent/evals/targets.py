"""What a scenario is run against: a function in this process, or an application over HTTP."""

import asyncio
import concurrent.futures
import inspect
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol
from urllib.parse import urlsplit

import httpx2
from msgspec import Struct

from otel_agent import bootstrap
from otel_agent.analysis.words import excerpt
from otel_agent.base import response_bodies
from otel_agent.evals import user_code
from otel_agent.evals.errors import SetupError
from otel_agent.protocols import lenient_json
from otel_agent.rules.limits import Limits
from otel_agent.settings import RA_H_PATH
from otel_agent.tracing import answers, blocks, scope, state
from otel_agent.tracing.budgets.budget import Budget
from otel_agent.tracing.values import PlainCopy

_MAX_ERROR_BYTES = 64 << 10
_MAX_QUOTED_CHARACTERS = 200


class TargetReply(Struct):
    """What a target made of one input."""

    answer: str | None = None  # if None, the answer is that of the recorded chat
    failure: str | None = None
    unreachable: bool = False
    ms: int = 0  # how long it took


class Target(Protocol):
    """An agent that can be given a scenario's inputs."""

    name: str
    records_in_process: bool  # if so, its spans are in the store when it has replied

    async def ask(self, turn_input: Any, headers: dict[str, str], timeout: float) -> TargetReply:
        """Give the agent one input. The W3C `headers` put its work into the scenario's trace."""

    async def close(self) -> None:
        """Release what the target holds, after the last input."""


class FunctionTarget:
    """A function of the user's, named as `module:function`. Loading it raises SetupError."""

    records_in_process = True

    def __init__(self, name: str) -> None:
        self.name = name
        self._function = user_code.load("target", name)

    async def ask(self, turn_input: Any, headers: dict[str, str], timeout: float) -> TargetReply:
        """Call the function, and wait until what it recorded is in the store."""
        ambient = scope.Ambient.here()
        started = time.monotonic()
        # A thread cannot be stopped at the timeout, but this budget refuses its next model call.
        budget = Budget(Limits(max_seconds=timeout), "its scenario")
        ambient._replace(scope=scope.Scope(budgets=(budget,))).enter()
        try:
            with blocks.continue_trace(headers):
                result = await self._call(turn_input)
            ms = round(1000 * (time.monotonic() - started))
            return TargetReply(answer=_as_answer(result), ms=ms)
        except BaseException as error:
            task = asyncio.current_task()
            if task and task.cancelling():  # by us, at the timeout or at Ctrl-C
                raise
            return TargetReply(failure=f"it raised {user_code.describe_error(error)}")
        finally:
            ambient.enter()
            _end_implicit_chats(headers["traceparent"])
            await asyncio.to_thread(bootstrap.flush)

    async def _call(self, turn_input: Any) -> Any:
        """Run the function to its end, whether it is sync or async, and a generator or not."""
        result = await _in_daemon_thread(lambda: self._call_in_thread(turn_input))
        if inspect.isawaitable(result):
            result = await result
        if inspect.isasyncgen(result):
            return _joined([item async for item in result])
        return result

    def _call_in_thread(self, turn_input: Any) -> Any:
        """Do the part of a call that may block. An input that is a dict gives keyword arguments."""
        if type(turn_input) is dict:
            return _consume_if_generator(self._function(**turn_input))
        return _consume_if_generator(self._function(turn_input))

    async def close(self) -> None:
        pass


def _consume_if_generator(result: Any) -> Any:
    if inspect.isgenerator(result):
        return _joined(result)
    return result


def _joined(chunks: Iterable[Any]) -> Any:
    """Join the chunks of a stream that are text. If it has no text, return its last object."""
    items = list(chunks)
    text = "".join(item for item in items if isinstance(item, str))
    if text or not items:
        return text
    return items[-1] if answers.is_structured(items[-1]) else None


def _as_answer(result: Any) -> str | None:
    """Return what a function returned as text, or None if its chat has the answer.

    That is so if it returned nothing, or a library's envelope around the model's reply.
    """
    answer = answers.answer_in(result)
    if answer is not None or result is None or answers.is_from_a_library(result):
        return answer
    kind: Any = type(result)
    if kind.__str__ is not object.__str__:
        return str(result)
    if kind.__repr__ is object.__repr__:  # which would show only its address
        fields = getattr(result, "__dict__", {})
        result = {name: value for name, value in fields.items() if not name.startswith("_")}
    plain = PlainCopy(result).value
    return plain if type(plain) is str else lenient_json.encode(plain)


def _end_implicit_chats(traceparent: str) -> None:
    """End the chats that undecorated calls started in a trace, which would stay open otherwise."""
    recorder = state.active
    if recorder:
        trace_id = traceparent.split("-")[1]
        recorder.implicit.end_trace(int(trace_id, 16))


async def _in_daemon_thread(work: Callable[[], Any]) -> Any:
    """Run a function in a daemon thread, so that one that hangs does not hold up the exit.

    Our hook on threads carries the context into it.
    """
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except StopIteration as error:  # asyncio's futures refuse this one
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


class ApplicationTarget:
    """An application to which each input is posted as JSON. A bad URL raises SetupError."""

    records_in_process = False

    def __init__(self, url: str, headers: dict[str, str]) -> None:
        try:
            self.name = _url_without_secrets(url)
            limits = httpx2.Limits(max_connections=None)
            self._client = httpx2.AsyncClient(headers=headers, timeout=None, limits=limits)
        except (ValueError, httpx2.InvalidURL):
            raise SetupError("the URL should look like http://localhost:8000/chat") from None
        self._url = url

    async def ask(self, turn_input: Any, headers: dict[str, str], timeout: float) -> TargetReply:
        """Post an input, and wait for the end of the response. The answer comes from the store."""
        body = self._request_body(turn_input)
        try:
            posting = self._client.stream("POST", self._url, json=body, headers=headers)
            async with posting as response:
                error_text = await _read_to_the_end(response)
        except httpx2.ConnectError as error:
            failure = f"the application is down: cannot connect to {self.name} ({error})"
            return TargetReply(failure=failure, unreachable=True)
        except httpx2.HTTPError as error:
            cause = str(error) or type(error).__name__
            return TargetReply(failure=f"the HTTP request broke off: {cause}")

        if response.is_success:
            return TargetReply(ms=round(1000 * response.elapsed.total_seconds()))
        if response.is_redirect:
            detail = f"see {response.headers.get('location')}"
        else:
            detail = excerpt(error_text, _MAX_QUOTED_CHARACTERS)
        return TargetReply(failure=f"the application answered {response.status_code}: {detail}")

    def _request_body(self, turn_input: Any) -> Any:
        """Return the JSON to post. A text becomes `message`, and RA-H also gets `messages`."""
        body = turn_input
        if type(turn_input) is str:
            body = {"message": turn_input}
        if self.name.endswith(RA_H_PATH) and "message" in lenient_json.obj(body):
            return {"messages": [{"role": "user", "content": body["message"]}], **body}
        return body

    async def close(self) -> None:
        await self._client.aclose()


def _url_without_secrets(url: str) -> str:
    """Return an HTTP URL without its user, password and query. Any other raises ValueError."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not httpx2.URL(url).host:
        raise ValueError("not an HTTP URL")
    _credentials, _, host_and_port = parts.netloc.rpartition("@")
    return f"{parts.scheme}://{host_and_port}{parts.path}"


async def _read_to_the_end(response: httpx2.Response) -> str:
    """Discard the body of a successful response, or return the start of a failed one's."""
    if not response.is_success:
        body = await response_bodies.aread(response, _MAX_ERROR_BYTES)
        return body.text
    async for _ in response.aiter_raw():
        pass
    return ""
