"""OpenTelemetry tracing for LLM agents. The names here are the public API; every module below is private."""

from otel_agent.bootstrap import flush, init, shutdown
from otel_agent.tracing.blocks import annotate, chat, event, phase, session
from otel_agent.tracing.decorators import traced_chat, traced_tool
from otel_agent.tracing.manual_calls import record_call

__all__ = [
    "annotate",
    "chat",
    "event",
    "flush",
    "init",
    "phase",
    "record_call",
    "session",
    "shutdown",
    "traced_chat",
    "traced_tool",
]
