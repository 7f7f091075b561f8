"""Get our refusals through SDKs made with Stainless, such as OpenAI's and Anthropic's.

Those retry any Exception, and then disguise it as a connection error. So a refusal crosses the SDK
inside a BaseException, and is unwrapped where it leaves the SDK's `request` method.
"""

from contextvars import ContextVar
from typing import Any

from otel_agent.base.guard import Refusal
from otel_agent.base.patching import Function, patch
from otel_agent.tracing.scope import current_worker_id

_SDKS = ("openai", "anthropic", "groq", "cerebras.cloud.sdk", "together")

# The thread or task that is inside an SDK's `request`, where a `_Carrier` will be caught
_worker_in_sdk: ContextVar[int | None] = ContextVar("otel_agent.worker_in_sdk", default=None)


class _Carrier(BaseException):
    """Holds a refusal on its way from the HTTP client to the SDK's `request`."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal)
        self.refusal = refusal


def install() -> None:
    for sdk in _SDKS:
        patch(f"{sdk}._base_client", "SyncAPIClient.request", _wrap_sync, optional=True)
        patch(f"{sdk}._base_client", "AsyncAPIClient.request", _wrap_async, optional=True)


def carried(refusal: Refusal) -> BaseException:
    """Return what to raise for this refusal: a carrier inside such an SDK, and otherwise itself."""
    if _worker_in_sdk.get() == current_worker_id():
        return _Carrier(refusal)
    return refusal


def _wrap_sync(original: Function) -> Function:
    def request(*args: Any, **kwargs: Any) -> Any:
        outer_worker = _worker_in_sdk.get()
        _worker_in_sdk.set(current_worker_id())
        try:
            return original(*args, **kwargs)
        except _Carrier as carrier:
            raise carrier.refusal.with_traceback(None) from None
        finally:
            _worker_in_sdk.set(outer_worker)

    return request


def _wrap_async(original: Function) -> Function:
    async def request(*args: Any, **kwargs: Any) -> Any:
        outer_worker = _worker_in_sdk.get()
        _worker_in_sdk.set(current_worker_id())
        try:
            return await original(*args, **kwargs)
        except _Carrier as carrier:
            raise carrier.refusal.with_traceback(None) from None
        finally:
            _worker_in_sdk.set(outer_worker)

    return request
