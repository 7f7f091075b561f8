"""Getting a refusal of ours through SDKs made with Stainless, which retry any Exception and then disguise it."""

from contextvars import ContextVar
from typing import Any

from otel_agent.base.guard import Refusal
from otel_agent.base.patching import Function, patch
from otel_agent.tracing.scope import worker

_SDKS = ("openai", "anthropic", "groq", "cerebras.cloud.sdk", "together")

_catcher: ContextVar[int | None] = ContextVar("otel_agent.catcher", default=None)


class _Carrier(BaseException):
    """It lives only between the wire and the SDK's `request`."""


def install() -> None:
    for sdk in _SDKS:
        patch(f"{sdk}._base_client", "SyncAPIClient.request", _wrap_sync, optional=True)
        patch(f"{sdk}._base_client", "AsyncAPIClient.request", _wrap_async, optional=True)


def carried(refusal: Refusal) -> BaseException:
    return _Carrier(refusal) if _catcher.get() == worker() else refusal


def _wrap_sync(original: Function) -> Function:
    def request(*args: Any, **kwargs: Any) -> Any:
        before = _catcher.get()
        _catcher.set(worker())
        try:
            return original(*args, **kwargs)
        except _Carrier as carrier:
            raise carrier.args[0].with_traceback(None) from None
        finally:
            _catcher.set(before)

    return request


def _wrap_async(original: Function) -> Function:
    async def request(*args: Any, **kwargs: Any) -> Any:
        before = _catcher.get()
        _catcher.set(worker())
        try:
            return await original(*args, **kwargs)
        except _Carrier as carrier:
            raise carrier.args[0].with_traceback(None) from None
        finally:
            _catcher.set(before)

    return request
