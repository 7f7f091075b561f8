"""OpenTelemetry tracing for LLM agents.

The names that `otel_agent` exports are the public API, together with the two exporters and the
pytest fixture. Every other module is private. While recording is off, the decorators and blocks
run your code and record nothing.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from otel_agent.api import evals_app, install_change_log, load_messages, replay
    from otel_agent.bootstrap import flush, init, shutdown
    from otel_agent.rules.limits import LimitExceeded, Limits
    from otel_agent.rules.replay import ReplayError
    from otel_agent.tracing.blocks import annotate, chat, continue_trace, event, phase, session
    from otel_agent.tracing.decorators import traced_chat, traced_tool
    from otel_agent.tracing.manual_calls import record_call
    from otel_agent.tracing.scoring import score, trace_id
else:

    def __getattr__(name: str) -> object:
        """Load the public API at its first use.

        Commands that only read the store then do not wait for OpenTelemetry to be imported.
        """
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _load_api()
        return globals()[name]

    def _load_api() -> None:
        """Import the modules that define the public names, and copy those names here."""
        from otel_agent import api, bootstrap
        from otel_agent.rules import limits
        from otel_agent.rules import replay as replay_rules
        from otel_agent.tracing import blocks, decorators, manual_calls, scoring

        modules = (bootstrap, blocks, decorators, manual_calls, scoring, limits, replay_rules, api)
        public = {}
        for module in modules:
            for name, value in vars(module).items():
                if name in __all__:
                    public[name] = value
        globals().update(public)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "LimitExceeded",
    "Limits",
    "ReplayError",
    "annotate",
    "chat",
    "continue_trace",
    "evals_app",
    "event",
    "flush",
    "init",
    "install_change_log",
    "load_messages",
    "phase",
    "record_call",
    "replay",
    "score",
    "session",
    "shutdown",
    "trace_id",
    "traced_chat",
    "traced_tool",
]
