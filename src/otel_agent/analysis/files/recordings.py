"""A recorded session, as answers to replay or as a history to resume.

It comes from the store or from an exported file.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

from otel_agent.analysis.files import importing
from otel_agent.analysis.reports.context import last_call
from otel_agent.analysis.session import figures, histories
from otel_agent.analysis.session.tree import NotFound, Session, load
from otel_agent.base.errors import StoreError
from otel_agent.protocols import BY_NAME, lenient_json
from otel_agent.protocols.genai import GENAI
from otel_agent.protocols.reader import MAX_BODY_BYTES
from otel_agent.rules.replay import RecordedAnswer, ReplayError, redaction_rule_in
from otel_agent.settings import without_password
from otel_agent.store.db.snapshots import snapshot
from otel_agent.store.read import contents
from otel_agent.store.read import sessions as queries
from otel_agent.store.read.records import CallRecord
from otel_agent.store.write import transfer


def is_file(source: str) -> bool:
    """Whether a source names an exported file, and not a session in the store."""
    return source.lower().endswith((".jsonl", ".zst")) or os.path.isfile(source)


@contextlib.contextmanager
def _opened(source: str, db: str | None) -> Iterator[list[Session]]:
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
                yield [load(store, source)]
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


def _read_sessions(path: str) -> list[transfer.Bundle]:
    with open(path, "rb") as file:
        bundles = [bundle for bundle in importing.read(file) if bundle.session_id is not None]
    if not bundles:
        raise NotFound("the file has no session")
    return bundles


def answers(source: str, db: str | None, *, only_whole: bool = False) -> list[RecordedAnswer]:
    """Return the answers of a recording. Raises ReplayError.

    `only_whole` leaves out errors and broken streams, which may be what ended the run.
    """
    with _opened(source, db) as sessions:
        found = [answer for session in sessions for answer in _answers(session, only_whole)]
    if not found and not only_whole:
        raise ReplayError(
            f"{source} has no call with its bodies, so it cannot be replayed; "
            "it was recorded without content, or not at the wire"
        )
    return found


def _answers(session: Session, only_whole: bool) -> Iterator[RecordedAnswer]:
    usable = [call for call in session.calls if _can_be_replayed(call, only_whole)]
    calls = _in_replay_order(session, usable)
    requests = contents.RequestBodies(session.store, calls)
    for call in calls:
        yield RecordedAnswer(
            number=session.call_numbers[call],
            protocol=call.protocol or "",
            model=call.request_model,
            request=functools.partial(requests.body, call),
            status=call.http_status or 0,
            body=_whole_response_body(session, call),
            streamed=call.first_chunk_latency_ms is not None,
            cost_usd=figures.bill_as_recorded([call]).cost_usd,
        )


def _can_be_replayed(call: CallRecord, only_whole: bool) -> bool:
    if call.protocol in (None, GENAI.name):  # it was not recorded at the wire
        return False
    if not call.http_status:  # it got no response, so it was tried again or ended the run
        return False
    return not only_whole or call.outcome in ("completed", "closed")


def _in_replay_order(session: Session, calls: list[CallRecord]) -> list[CallRecord]:
    """Choose and order the calls of a session that may hold several runs.

    Of two runs under one name, the later answers first. If it resumed the earlier, it stands for
    both.
    """
    # A program that names its session adds each replay to the recording.
    live = [call for call in calls if not call.replayed] or calls
    live_chats = {call.chat_span_id for call in live}
    run_id, chats_of_last_run = queries.last_run(session.store, session.id, live_chats)
    candidates = calls if run_id else live
    of_last_run = [call for call in candidates if call.chat_span_id in chats_of_last_run]
    if run_id and any(call.replayed for call in of_last_run):
        return of_last_run
    return of_last_run + [call for call in live if call.chat_span_id not in chats_of_last_run]


def _whole_response_body(session: Session, call: CallRecord) -> bytes | None:
    """Read a call's response body. Return None if it was withheld or cut."""
    body = contents.read_body(session.store, call.response_body_id) or b""
    if body == contents.WITHHELD:
        return None
    if call.cut and len(body) >= MAX_BODY_BYTES // 2:  # if it is short, the request body was cut
        return None
    return body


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
    with _opened(source, db) as sessions:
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
