"""Joining a task's first steps into one chat, once a later one shows that a program made them.

Until then each step looked like a person's message, and began a chat of its own.
"""

from otel_agent.rules import recurrence
from otel_agent.rules.text_steps import Match
from otel_agent.tracing import inferred_tools
from otel_agent.tracing.chat import Beginning, Chat


def note_beginning(chat: Chat, earlier: Chat, match: Match) -> None:
    """Note that a chat began with a message that answers the earlier one's reply."""
    if earlier.limits.own_breach or match.tracked.is_answered:
        return
    chat.beginning = Beginning(earlier, match)
    chat.text_steps.go_on_from(earlier.text_steps, match)
    # A long conversation must not keep all its chats alive.
    for oldest in _chats_back_from(chat, recurrence.MAX_EXCHANGES)[recurrence.MAX_EXCHANGES - 1 :]:
        oldest.beginning = None


def join(latest: Chat, steps: int) -> Chat:
    """Make a chat, and those of the `steps - 1` before it, part of the one before. Return that."""
    *parts, first = _chats_back_from(latest, steps)
    if not parts:
        latest.reopen()
        return latest
    first.reopen()
    first.text_steps.take_over(latest.text_steps)
    for part in reversed(parts):
        assert part.beginning
        match = part.beginning.match
        part.beginning = None
        part.end("ok", part.span.start_ns)  # the latest may have been waiting
        first.absorb(part)
        reading = first.text_steps.read_in_hindsight(match)
        inferred_tools.record_text_step(first, match, reading, part.span.start_ns)
    first.publish()
    return first


def _chats_back_from(latest: Chat, steps: int) -> list[Chat]:
    """Return a chat and up to `steps` of those that it goes on from, the latest first."""
    chats = [latest]
    while len(chats) <= steps and chats[-1].beginning:
        chats.append(chats[-1].beginning.earlier)
    return chats
