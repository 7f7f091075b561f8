"""What a scenario is run against: a function in this process, or an application over HTTP."""

import asyncio
import concurrent.futures
import contextlib
import inspect
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol
from urllib.parse import urlsplit

import httpx2
from msgspec import Struct

from otel_agent import bootstrap
from otel_agent.analysis.words import excerpt
from otel_agent.base import response_bodies
from otel_agent.evals import user_code
from otel_agent.evals.dataset import Mistake
from otel_agent.protocols import lenient_json
from otel_agent.rules.limits import Limits
from otel_agent.settings import RA_H_PATH
from otel_agent.tracing import blocks, scope, state
from otel_agent.tracing.budgets.budget import Budget
from otel_agent.tracing.values import PlainCopy

_MAX_ERROR_BYTES = 64 << 10


class TargetReply(Struct):
    answer: str | None = None  # None: that of the chat
    failure: str | None = None
    unreachable: bool = False
    ms: int = 0


class Target(Protocol):
    name: str
    records_here: bool  # so its spans are in the store when it has replied

    async def ask(self, given: Any, headers: dict[str, str], timeout: float) -> TargetReply: ...
    async def close(self) -> None: ...


class FunctionTarget:
    records_here = True

    def __init__(self, name: str) -> None:
        """Raises Mistake."""
        self.name, self._function = name, user_code.load("target", name)

    async def ask(self, given: Any, headers: dict[str, str], timeout: float) -> TargetReply:
        arguments, keywords = ((), given) if type(given) is dict else ((given,), {})
        # A thread cannot be stopped, but this refuses its next call.
        here, started = scope.Ambient.here(), time.monotonic()
        here._replace(
            scope=scope.Scope(budgets=(Budget(Limits(max_seconds=timeout), "its scenario"),))
        ).enter()
        try:
            with blocks.continue_trace(headers):
                result = await _in_a_thread(lambda: _whole(self._function(*arguments, **keywords)))
                result = await result if inspect.isawaitable(result) else result
                if inspect.isasyncgen(result):
                    result = _whole(item for item in [item async for item in result])
            ms = round(1000 * (time.monotonic() - started))
            result = (
                lenient_json.encode(PlainCopy(result).value)
                if isinstance(result, dict | list)
                else result
            )
            return TargetReply(result if isinstance(result, str) else None, ms=ms)
        except BaseException as error:
            if (
                task := asyncio.current_task()
            ) and task.cancelling():  # by us, at the timeout or at Ctrl-C
                raise
            return TargetReply(failure=f"it raised {user_code.failure(error)}")
        finally:
            here.enter()
            if active := state.active:
                active.implicit.end_trace(int(headers["traceparent"].split("-")[1], 16))
            await asyncio.to_thread(bootstrap.flush)

    async def close(self) -> None:
        pass


def _whole(result: Any) -> Any:
    if not inspect.isgenerator(result):
        return result
    return "".join(item for item in result if isinstance(item, str)) or None


async def _in_a_thread(work: Callable[[], Any]) -> Any:
    """A daemon thread, so that one that hangs does not hold up the exit. Our hook carries the context into it."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(
                RuntimeError(repr(error)) if isinstance(error, StopIteration) else error
            )

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


class ApplicationTarget:
    records_here = False

    def __init__(self, url: str, headers: dict[str, str]) -> None:
        """Raises Mistake."""
        with contextlib.suppress(ValueError, httpx2.InvalidURL):
            if (parts := urlsplit(url)).scheme in ("http", "https") and httpx2.URL(url).host:
                self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"  # without secrets
                self._url, limits = url, httpx2.Limits(max_connections=None)
                self._client = httpx2.AsyncClient(headers=headers, timeout=None, limits=limits)
                return
        raise Mistake("the URL should look like http://localhost:8000/chat")

    async def ask(self, given: Any, headers: dict[str, str], timeout: float) -> TargetReply:
        try:
            body = {"message": given} if type(given) is str else given
            if self.name.endswith(RA_H_PATH) and "message" in lenient_json.obj(body):
                body = {"messages": [{"role": "user", "content": body["message"]}], **body}
            async with self._client.stream(
                "POST", self._url, json=body, headers=headers
            ) as response:
                error_text = await _drain(response)
        except httpx2.ConnectError as error:
            failure = f"the application is down: cannot connect to {self.name} ({error})"
            return TargetReply(failure=failure, unreachable=True)
        except httpx2.HTTPError as error:
            return TargetReply(failure=f"the request broke off: {error or type(error).__name__}")
        if response.is_success:
            return TargetReply(ms=round(1000 * response.elapsed.total_seconds()))
        said = (
            f"see {response.headers.get('location')}"
            if response.is_redirect
            else excerpt(error_text, 200)
        )
        return TargetReply(failure=f"the application answered {response.status_code}: {said}")

    async def close(self) -> None:
        await self._client.aclose()


async def _drain(response: httpx2.Response) -> str:
    """Wait for the end of a successful response, or return the start of a failed one. The store has the answer."""
    if not response.is_success:
        return (await response_bodies.aread(response, _MAX_ERROR_BYTES)).text
    async for _ in response.aiter_raw():
        pass
    return ""
