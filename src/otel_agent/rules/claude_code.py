"""Tells what Claude Code has written into a conversation from what a person or a model said."""

import re

NO_MODEL = "<synthetic>"  # the model of a message that Claude Code wrote itself
STATUS_IN_AN_ERROR = re.compile(r"API Error: (\d{3})\b")
# With more than this, the count of a reply's output cannot be its final one.
MAX_CHARACTERS_PER_TOKEN = 6

# Matches what is added to a person's words, such as <ide_selection>...</ide_selection>.
_ADDED_CONTEXT = re.compile(r"<(system-reminder|ide_\w+)>.*?(?P<closing></\1>|\Z)", re.DOTALL)
_COMMAND = re.compile(r"\s*<(command-name|command-message|bash-input)>")


def typed_text(said: str) -> str | None:
    """Return a message without what Claude Code wraps it in or adds, or None if nothing is left."""
    if "<" not in said:
        return said or None
    typed = _ADDED_CONTEXT.sub(_kept_if_unclosed, said)
    if typed != said:
        typed = typed.strip()
    if is_command(typed):
        command = f"{_element(typed, 'command-name')} {_element(typed, 'command-args')}".strip()
        return command or f"!{_element(typed, 'bash-input')}"
    if typed.startswith("<task-notification>"):
        return f"Notification: {_element(typed, 'summary') or 'a background task has ended'}"
    return typed or None


def is_command(said: str) -> bool:
    """Whether a message stands for a slash command, or for a shell command after "!"."""
    return _COMMAND.match(said) is not None


def _kept_if_unclosed(added: re.Match[str]) -> str:
    """Drop an element. A lone tag is the person's own word."""
    return "" if added["closing"] else added[0]


def _element(said: str, tag: str) -> str:
    return said.partition(f"<{tag}>")[2].partition(f"</{tag}>")[0].strip()
