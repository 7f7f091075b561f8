"""The three texts that sum up a chat: the system prompt, the user's message and the answer."""

from otel_agent.protocols.types import Message
from otel_agent.rules.claude_code import typed_text
from otel_agent.rules.sent import RequestView
from otel_agent.spans import ChatContent, Invocation
from otel_agent.tracing.values import MAX_CHARACTERS, cut

_MAX_TEXT_CHARACTERS = 10 * MAX_CHARACTERS


class ChatTexts:
    """Collects a chat's texts from its calls. Those that the program gives take precedence.

    An "auxiliary" call is one that a tool makes, or one for an embedding or an image. Its texts
    count only for as long as the chat has had no main call.
    """

    __slots__ = ("forced_output", "given", "has_main_call", "seen")

    def __init__(self, invocation: Invocation | None) -> None:
        self.seen = ChatContent()
        self.given = ChatContent(invocation=invocation)
        self.has_main_call = False
        # The arguments of a tool that the latest call was forced to ask for. Unless a result
        # follows, they are structured output.
        self.forced_output: str | None = None

    def note_request(
        self, sent: RequestView, *, is_auxiliary: bool, may_have_new_message: bool
    ) -> bool:
        """Take the system prompt and the user's message from a call. Return whether they changed.

        Without `may_have_new_message`, the message that the chat already has stays.
        """
        self.forced_output = None
        system = user = None
        if self.has_main_call:
            system = self.seen.system
            user = self.seen.user
        self.has_main_call = not is_auxiliary

        if may_have_new_message or not user:
            user = _last_user_text(sent.tail) or user or _newest_user_text(sent)
        system = system or sent.request.system_text(sent.tail)
        if user == self.seen.user and system == self.seen.system:
            return False
        self.seen.user = user
        self.seen.system = system
        return True

    def note_answer(self, text: str, forced_output: str | None, *, is_auxiliary: bool) -> None:
        if is_auxiliary and self.has_main_call:
            return
        self.forced_output = forced_output
        if text:
            self.seen.answer = text

    def shorten(self, length: int) -> None:
        """Keep only the start of each text that the calls showed."""
        self.seen.system = _at_most(self.seen.system, length)
        self.seen.user = _at_most(self.seen.user, length)
        self.seen.answer = _at_most(self.seen.answer, length)
        self.forced_output = _at_most(self.forced_output, length)

    def content(self, *, has_ended: bool) -> ChatContent:
        """Return the texts to store. A reply counts as the answer only once the chat has ended."""
        answer = self.given.answer or None
        if has_ended and not answer:
            answer = self.forced_output or self.seen.answer
        return ChatContent(
            system=_at_most(self.given.system or self.seen.system, _MAX_TEXT_CHARACTERS),
            user=_at_most(self.given.user or self.seen.user, _MAX_TEXT_CHARACTERS),
            answer=_at_most(answer, _MAX_TEXT_CHARACTERS),
            invocation=self.given.invocation,
        )


def _last_user_text(messages: list[Message]) -> str | None:
    for message in reversed(messages):
        typed = typed_text(message.text) if message.role == "user" else None
        if typed:
            return typed
    return None


def _newest_user_text(sent: RequestView) -> str | None:
    said = sent.request.newest_user_text()
    return typed_text(said or "") or said


def _at_most(text: str | None, length: int) -> str | None:
    if text and len(text) > length:
        return cut(text, length)
    return text
