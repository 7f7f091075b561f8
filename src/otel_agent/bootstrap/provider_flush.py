"""Flushing with the application's tracer provider. This imports the SDK, which is slow."""

from collections.abc import Callable

from opentelemetry.sdk.trace import SpanProcessor


class FlushWithProvider(SpanProcessor):
    """Flushes our outputs whenever the provider is flushed, as serverless handlers do last."""

    def __init__(self, flush: Callable[[float], bool]) -> None:
        self._flush = flush

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        return self._flush(timeout_millis / 1000)
