"""A recorded session, from the store or an exported file, as answers to replay or as a history to resume."""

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
    return source.lower().endswith((".jsonl", ".zst")) or os.path.isfile(source)


@contextlib.contextmanager
def _opened(source: str, db: str | None) -> Iterator[list[Session]]:
    """Raises ReplayError."""
    try:
        if is_file(source):
            with open(source, "rb") as file, transfer.in_memory(found := _sessions(file)) as store:
                yield [load(store, parcel.session_id) for parcel in found]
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
        where = (
            source if is_file(source) else f'session "{source}" from ' + without_password(db or "")
        )
        raise ReplayError(
            f"cannot read {where}: {getattr(error, 'strerror', None) or error}"
        ) from None


def _sessions(file: Any) -> list[transfer.Bundle]:
    if found := [parcel for parcel in importing.read(file) if parcel.session_id is not None]:
        return found
    raise NotFound("the file has no session")


def answers(source: str, db: str | None, *, only_whole: bool = False) -> list[RecordedAnswer]:
    """`only_whole` leaves out errors and broken streams, which may be what ended the run. Raises ReplayError."""
    with _opened(source, db) as sessions:
        found = [answer for session in sessions for answer in _answers(session, only_whole)]
    if not found and not only_whole:
        raise ReplayError(
            f"{source} has no call with its bodies, so it cannot be replayed; "
            "it was recorded without content, or not at the wire"
        )
    return found


def _answers(session: Session, only_whole: bool) -> Iterator[RecordedAnswer]:
    # A call that got no response was tried again, or ended the run.
    calls = [
        call
        for call in session.calls
        if call.protocol not in (None, GENAI.name) and call.http_status
    ]
    calls = [call for call in calls if not only_whole or call.outcome in ("completed", "closed")]
    # A program that names its session adds each replay to the recording.
    live = [call for call in calls if not call.replayed] or calls
    # Of two runs under one name, the later answers first. If it resumed the earlier, it stands for both.
    run_id, latest = queries.last_run(
        session.store, session.id, {call.chat_span_id for call in live}
    )
    own = [call for call in (calls if run_id else live) if call.chat_span_id in latest]
    has_resumed = run_id and any(call.replayed for call in own)
    calls = own + [call for call in live if call.chat_span_id not in latest and not has_resumed]
    requests = contents.Requests(session.store, calls)
    for call in calls:
        body = contents.read_body(session.store, call.response_body_id) or b""
        yield RecordedAnswer(
            session.call_numbers[call],
            call.protocol or "",
            call.request_model,
            functools.partial(requests.body, call),
            call.http_status or 0,
            None
            if body == contents.WITHHELD or (call.cut and len(body) >= MAX_BODY_BYTES // 2)
            else body,
            call.first_chunk_latency_ms is not None,
            figures.bill_as_recorded([call]).cost_usd,
        )


def messages(source: str, db: str | None, *, allow_redacted: bool) -> list[Any]:
    """Return a session's last conversation. Raises ReplayError."""
    conversation = _last_conversation(source, db)
    for number, message in enumerate(conversation, 1):
        if not allow_redacted and (
            rule := redaction_rule_in(lenient_json.encode(message).encode())
        ):
            raise ReplayError(
                f"message {number} of {source} held a secret, which was redacted ({rule}); "
                "pass allow_redacted=True to get it with [REDACTED:...] in its place"
            )
    return conversation


def _last_conversation(source: str, db: str | None) -> list[Any]:
    with _opened(source, db) as sessions:
        session = sessions[-1]
        if (last := last_call(session)) is None:
            raise ReplayError(
                f"{source} has no stored messages; it was recorded without content, or without calls"
            )
        answer = histories.response(session.store, last)
        # Providers refuse a history in which a tool request has no result.
        is_final = last.outcome == "completed" and answer.text and not answer.tool_requests
        return [
            *_history(session, last),
            *(BY_NAME[last.protocol or ""].write_answer(answer) if is_final else ()),
        ]


def _history(session: Session, call: CallRecord) -> list[Any]:
    """With the earlier turns of a chained call, which the provider keeps."""
    protocol = BY_NAME[call.protocol or ""]
    history: list[Any] = []
    while True:
        sent = map(lenient_json.decode, contents.read_history(session.store, call.history_id))
        history[:0] = [
            {"role": "user", "content": one} if type(one) is str else one for one in sent
        ]
        if call not in session.histories.continues:
            return history
        call = session.histories.continues[call]
        history[:0] = protocol.write_answer(histories.response(session.store, call))
