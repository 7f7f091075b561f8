"""What all the spans of one recording share: the settings, the outputs and what is running."""

from collections.abc import Callable
from typing import Protocol

from opentelemetry import trace

from otel_agent.base import attributes as attr
from otel_agent.base import native, pseudonyms
from otel_agent.base.guard import warn_once
from otel_agent.base.redaction import Redactor
from otel_agent.settings import Settings
from otel_agent.spans import SpanData
from otel_agent.tracing.exported_content import ExportedContent
from otel_agent.tracing.id_generator import IdGenerator


class Outputs(Protocol):
    """Where spans go. `bootstrap` puts the store, the events file and OTLP behind this."""

    own_tracer: trace.Tracer | None  # for OTLP, while the application has no tracer provider

    def load(self) -> None:
        """Import the modules that `connect` will need."""

    def connect(self, redactor: Redactor, process_session: Callable[[], str]) -> None:
        """Set the outputs up. The session is a function, because a fork changes it."""

    def join(self, provider: trace.TracerProvider) -> None:
        """Start to work with the application's tracer provider, which has just been found."""

    def store(self, span: SpanData, size: int) -> None:
        """Queue a span. `size` is the length of the attributes that the program gave it."""

    def count_loss(self, cause: str) -> None:
        """Count something that was dropped before it reached a queue."""

    def note_idle(self) -> None:
        """Note that a span has ended, and that nothing else is running."""


class Unfinished(Protocol):
    """A chat, a tool call or an HTTP exchange that is running."""

    @property
    def is_busy(self) -> bool:
        """Whether work is in flight that would be lost if the program were ended."""

    def interrupt(self) -> None:
        """End now, because recording is about to stop."""


class SpanSink:
    """The part of a recorder that spans and chats need. It knows nothing about them."""

    def __init__(
        self,
        settings: Settings,
        outputs: Outputs,
        ids: IdGenerator,
        provider: trace.TracerProvider | None,
    ) -> None:
        """Without a `provider`, the global one is used as soon as the application sets it."""
        self.settings = settings
        self.outputs = outputs
        self.ids = ids
        self.redactor = Redactor(settings.redact)
        self.exported_content = ExportedContent(self.redactor)
        self.unfinished: dict[Unfinished, None] = {}  # in the order in which they started
        self.top_level_chats = 0  # how many the program has opened so far
        self.forks = 0  # between the process that started recording and this one
        self._given_provider = provider
        self._has_found_no_provider = False
        self._application_tracer: trace.Tracer | None = None
        self._lock = native.RLock()

    def tracer(self) -> trace.Tracer | None:
        """Return the tracer that makes the twin of each span, if spans are exported at all.

        We never set the global provider, so the application still can, at any time.
        """
        if self._application_tracer is not None:
            return self._application_tracer
        # The public way to ask searches the environment each time, and once is enough for that.
        if self._has_found_no_provider and getattr(trace, "_TRACER_PROVIDER", True) is None:
            return self.outputs.own_tracer
        provider = self._given_provider or trace.get_tracer_provider()
        if type(provider) in (trace.ProxyTracerProvider, trace.NoOpTracerProvider):
            self._has_found_no_provider = True
            return self.outputs.own_tracer
        with self._lock:
            if self._application_tracer is None:
                self._application_tracer = self._join(provider)
        return self._application_tracer

    def _join(self, provider: trace.TracerProvider) -> trace.Tracer:
        """Tell the outputs of the application's provider, and return our tracer from it."""
        self.outputs.join(provider)
        tracer = provider.get_tracer(attr.SCOPE)
        # In a seeded program the SDK's ids would repeat, and a second run would pass for the first.
        if type(getattr(tracer, "id_generator", None)).__name__ == "RandomIdGenerator":
            vars(tracer)["id_generator"] = self.ids
        return tracer

    def stored_id(self, identifier: str) -> str:
        """Return a user's or a session's id as it is recorded: without secrets, yet distinct."""
        return pseudonyms.stored_id(identifier, self.redactor.text)

    def note_loss(self, cause: str) -> None:
        """Count a span or an attribute that there was no room for, for `doctor` and `check`."""
        warn_once(f"a part of the trace is not stored, because {cause}")
        self.outputs.count_loss(cause)

    def after_fork(self) -> None:
        """Forget what was running. It belongs to the parent process, which will end it."""
        self._lock = native.RLock()
        self.unfinished = {}
        self.forks += 1
