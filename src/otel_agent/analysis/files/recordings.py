"""Opening a recorded session, and reading its last conversation.

It comes from the store or from an exported file.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from otel_agent.analysis.files import importing
from otel_agent.analysis.reports.context import last_call
from otel_agent.analysis.session import histories
from otel_agent.analysis.session.tree import NotFound, Session, load
from otel_agent.base.errors import StoreError
from otel_agent.protocols import BY_NAME, lenient_json
from otel_agent.rules.replay import ReplayError, redaction_rule_in
from otel_agent.settings import without_password
from otel_agent.store.db.snapshots import Snapshot, snapshot
from otel_agent.store.read import contents, loading
from otel_agent.store.read import sessions as queries
from otel_agent.store.read.records import CallRecord
from otel_agent.store.write import transfer


def is_file(source: str) -> bool:
    """Whether a source names an exported file, and not a session in the store."""
    return source.lower().endswith((".jsonl", ".zst")) or os.path.isfile(source)


@contextlib.contextmanager
def opened(source: str, db: str | None) -> Iterator[list[Session]]:
    """Open the sessions that a source names. Raises ReplayError."""
    try:
        if is_file(source):
            bundles = _read_sessions(source)
            with transfer.in_memory(bundles) as store:
                yield [load(store, bundle.session_id) for bundle in bundles]
        elif db is None:
            raise NotFound(
                f'there is no store to find session "{source}" in; name an exported file'
            )
        else:
            with snapshot(db) as store:
                yield [_load_session_or_run(store, source)]
    except NotFound as error:
        raise ReplayError(str(error)) from None
    except importing.Damaged as error:
        raise ReplayError(f"{source}, {error}") from None
    except (OSError, StoreError) as error:
        what = source
        if not is_file(source):
            what = f'session "{source}" from {without_password(db or "")}'
        cause = getattr(error, "strerror", None) or error
        raise ReplayError(f"cannot read {what}: {cause}") from None


def _load_session_or_run(store: Snapshot, source: str) -> Session:
    """Read a session, or a run that had several. A run's id is that of its default session."""
    if len(queries.of_run(store, source)) > 1:
        return Session(store, source, loading.read_run(store, source))
    return load(store, source)


def _read_sessions(path: str) -> list[transfer.Bundle]:
    with open(path, "rb") as file:
        bundles = [bundle for bundle in importing.read(file) if bundle.session_id is not None]
    if not bundles:
        raise NotFound("the file has no session")
    return bundles


def messages(source: str, db: str | None, *, allow_redacted: bool) -> list[Any]:
    """Return a session's last conversation. Raises ReplayError."""
    conversation = _last_conversation(source, db)
    if allow_redacted:
        return conversation
    for number, message in enumerate(conversation, 1):
        rule = redaction_rule_in(lenient_json.encode(message).encode())
        if rule:
            raise ReplayError(
                f"message {number} of {source} held a secret, which was redacted ({rule}); "
                "pass allow_redacted=True to get it with [REDACTED:...] in its place"
            )
    return conversation


def _last_conversation(source: str, db: str | None) -> list[Any]:
    """Return the history of a session's last call, and its answer if that is final."""
    with opened(source, db) as sessions:
        session = sessions[-1]
        call = last_call(session)
        if call is None:
            raise ReplayError(
                f"{source} has no stored messages; "
                "it was recorded without content, or without calls"
            )
        conversation = _history(session, call)
        answer = histories.response(session.store, call)
        # Providers refuse a history in which a tool request has no result.
        if call.outcome == "completed" and answer.text and not answer.tool_requests:
            conversation += BY_NAME[call.protocol or ""].write_answer(answer)
        return conversation


def _history(session: Session, call: CallRecord) -> list[Any]:
    """Return a call's messages, after the earlier turns that the provider kept if it is chained."""
    protocol = BY_NAME[call.protocol or ""]
    history = _sent_messages(session, call)
    while call in session.histories.continues:
        call = session.histories.continues[call]
        answer = protocol.write_answer(histories.response(session.store, call))
        history = [*_sent_messages(session, call), *answer, *history]
    return history


def _sent_messages(session: Session, call: CallRecord) -> list[Any]:
    """Read the messages in a call's request body. Plain text becomes a message of the user's."""
    sent = []
    for text in contents.read_history(session.store, call.history_id):
        message = lenient_json.decode(text)
        if type(message) is str:
            message = {"role": "user", "content": message}
        sent.append(message)
    return sent
