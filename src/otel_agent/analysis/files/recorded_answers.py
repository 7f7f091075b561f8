"""The calls of a recording, as the answers that a replay gives."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from otel_agent.analysis.files import recordings
from otel_agent.analysis.session import figures
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.analysis.words import count
from otel_agent.protocols.reader import MAX_BODY_BYTES
from otel_agent.rules.replay import Failure, RecordedAnswer, ReplayError, ReplayMode
from otel_agent.store.read import contents, loading
from otel_agent.store.read import sessions as queries
from otel_agent.store.read.records import CallRecord

_MAX_SESSIONS_OF_A_RUN = 100  # a run with more is a server's, whose sessions stand alone
_ERROR_NAME = re.compile(r"\w+")
# What clients raise when a response breaks off. Other errors in a 200 are in its body.
_BROKEN_RESPONSE = re.compile(
    r"\w*Timeout(Error)?|IncompleteRead\w*"
    r"|(Read|(Remote)?Protocol|ClientPayload|ResponseStreaming|ConnectionReset)Error"
)
# These calls were never tried, or a person stopped them.
_NOT_THE_CALLS_FAULT = ("ReplayError", "KeyboardInterrupt", "SystemExit")


class RunUpToACall(NamedTuple):
    """The run that a recorded call was made in, and that run's calls before it."""

    run: Session
    earlier_calls: list[CallRecord]


def answers(source: str, db: str | None, mode: ReplayMode) -> list[RecordedAnswer]:
    """Return the answers of a recording, in the order in which to give them. Raises ReplayError."""
    found: list[RecordedAnswer] = []
    with recordings.opened(source, db) as sessions:
        if mode.live_from:
            run, calls = up_to_call(sessions, mode.live_from)
            return list(_answers(run, [call for call in calls if _can_be_replayed(call, mode)]))
        for session in sessions:
            found += _answers(session, _in_replay_order(session, mode))
        if found and not mode.by_order and not recordings.is_file(source):
            found += _answers_of_other_sessions(sessions[0], mode)
    if not found and not mode.resumes:
        raise _nothing_to_replay(source)
    return found


def _nothing_to_replay(source: str) -> ReplayError:
    return ReplayError(
        f"{source} has no call with its bodies, so it cannot be replayed; "
        "it was recorded without content, or not at the wire"
    )


def up_to_call(sessions: list[Session], number: int) -> RunUpToACall:
    """Find the run that made a session's call. The number after its last call is allowed too."""
    if len(sessions) > 1:
        raise ReplayError("the file has several sessions; export only the one to go live in")
    (session,) = sessions
    if not any(call.has_its_real_bodies for call in session.calls):
        raise _nothing_to_replay(session.id)
    if number > len(session.calls) + 1:
        calls = count(len(session.calls), "call")
        raise ReplayError(f"session {session.id} has {calls}, so it cannot go live from {number}")

    call = session.calls[min(number, len(session.calls)) - 1]
    run = _run_of(session, call)
    if number > len(session.calls):
        return RunUpToACall(run, run.calls)
    position = [one.id for one in run.calls].index(call.id)
    return RunUpToACall(run, run.calls[:position])


def _run_of(session: Session, call: CallRecord) -> Session:
    """Read the run of the program that made a call."""
    run_id, _ = queries.last_run(session.store, session.id, {call.chat_span_id})
    if not run_id:
        return _between_starts(session, call)
    if len(queries.of_run(session.store, run_id)) > _MAX_SESSIONS_OF_A_RUN:
        return session
    return Session(session.store, session.id, loading.read_run(session.store, run_id))


def _between_starts(session: Session, call: CallRecord) -> Session:
    """Read a call's part of a session. The program started anew where its first request recurs."""
    runs: list[list[ChatNode]] = []
    opening = _opening(session.requests[0]) if session.requests else None
    for request in session.requests:
        if not runs or _opening(request) == opening != _opening(runs[-1][-1]):
            runs.append([])
        runs[-1].append(request)
    for requests in runs if len(runs) > 1 else []:
        chats = [chat for request in requests for chat in request.family()]
        if session.owner_of(call) in chats:
            chat_ids = [chat.record.id or 0 for chat in chats]
            return Session(
                session.store, session.id, loading.read_with_steps(session.store, chat_ids)
            )
    return session


def _opening(request: ChatNode) -> tuple[str | None, ...]:
    record = request.record
    return record.helper_name, record.system_message, record.user_message


def _answers_of_other_sessions(session: Session, mode: ReplayMode) -> Iterator[RecordedAnswer]:
    """Yield the answers that the same run got in its other sessions.

    The program starts from its beginning, and so makes those calls too.
    """
    live_chats = {call.chat_span_id for call in session.calls if not call.replayed}
    run_id, _ = queries.last_run(session.store, session.id, live_chats)
    if run_id is None or run_id == session.id:
        return
    names = queries.of_run(session.store, run_id)
    if len(names) > _MAX_SESSIONS_OF_A_RUN:
        return
    for name in names:
        if name == session.id:
            continue
        other = Session(session.store, name, loading.read_session(session.store, name))
        for answer in _answers(other, _in_replay_order(other, mode)):
            answer.other_session = name
            yield answer


def _answers(session: Session, calls: list[CallRecord]) -> Iterator[RecordedAnswer]:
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
            failure=_failure_of(call),
        )


def _can_be_replayed(call: CallRecord, mode: ReplayMode) -> bool:
    if not call.has_its_real_bodies:
        return False
    if mode.resumes:  # an error or a broken stream may be what ended the run
        return call.outcome in ("completed", "closed")
    return bool(call.http_status) or _failure_of(call) is not None


def _failure_of(call: CallRecord) -> Failure | None:
    """Return how a call broke off, if its connection failed or the program gave up waiting."""
    seconds = (call.latency_ms or 0) / 1000
    if call.outcome == "cancelled" and not call.finish_reason:
        return Failure("", seconds)
    name = _ERROR_NAME.match(call.error or "")
    if call.outcome != "error" or name is None or name[0] in _NOT_THE_CALLS_FAULT:
        return None
    if call.http_status and not _BROKEN_RESPONSE.fullmatch(name[0]):
        return None
    return Failure(name[0], seconds)


def _in_replay_order(session: Session, mode: ReplayMode) -> list[CallRecord]:
    """Choose and order the calls of a session that may hold several runs.

    Of two runs under one name, the later answers first. If it resumed the earlier, it stands for
    both.
    """
    calls = [call for call in session.calls if _can_be_replayed(call, mode)]
    # A program that names its session adds each replay to the recording.
    live = [call for call in calls if not call.replayed] or calls
    live_chats = {call.chat_span_id for call in live}
    run_id, chats_of_last_run = queries.last_run(session.store, session.id, live_chats)
    if len({call.session_id for call in calls}) > 1:  # it is one run, with all its sessions
        return calls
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
