"""Sending a scenario's turns to its target, and waiting until the store has what they recorded."""

import asyncio
import contextlib
import os
import time
from typing import Any

from msgspec import Struct

from otel_agent.evals import conversations
from otel_agent.evals.dataset import Scenario
from otel_agent.evals.targets import Target, TargetReply
from otel_agent.settings import without_password
from otel_agent.store.db.rows import timestamp
from otel_agent.store.db.snapshots import snapshot_or_empty
from otel_agent.store.read import loading, lookup, sessions
from otel_agent.store.read.periods import Period
from otel_agent.tracing import propagation

_POLL_SECONDS = 0.1
_COMMIT_SECONDS = 1.0  # within which another process's spans are in the store
_NOTHING_CAPTURED = "it returned, but made no chat and called no model that we capture"


class PlayedTurn(Struct):
    """A turn that was sent to the target. All the turns of an attempt share one trace."""

    reply: TargetReply
    trace_id: str
    earlier_chat_ids: set[int]  # the row ids of the chats that earlier turns made
    chat_ids: list[int] = []  # the row ids of the chats that this turn made


class TurnPlayer:
    """Plays the turns of every attempt in a run.

    If the application turns out not to record what we send it, `reason_to_give_up` says so. Each
    further attempt would only wait for its timeout.
    """

    def __init__(self, path: str, dataset_id: str, timeout_seconds: float) -> None:
        self._path = path
        self._dataset_id = dataset_id
        self._timeout_seconds = timeout_seconds
        self._has_seen_a_chat = False
        self.reason_to_give_up: str | None = None

    async def play(self, scenario: Scenario, target: Target, trace_id: str) -> list[PlayedTurn]:
        """Send a scenario's turns in order, until one fails. The last one still needs `finish`."""
        session = None
        if scenario.is_conversation:
            session = f"{scenario.id[:100]}-{trace_id[:8]}"
        history: list[conversations.Message] = []
        earlier_chat_ids: set[int] = set()
        played_turns = []

        for turn in scenario.turns:
            turn_input = turn.input
            if session:
                turn_input = conversations.fill_placeholders(turn.input, session, history)
            span_id = os.urandom(8).hex()
            headers = propagation.scenario_headers(
                trace_id, span_id, self._dataset_id, scenario.id, session
            )
            reply = await self._ask_and_wait(
                target, turn_input, headers, trace_id, earlier_chat_ids
            )
            played = PlayedTurn(reply, trace_id, earlier_chat_ids)
            played_turns.append(played)
            if reply.failure or turn is scenario.turns[-1]:
                break
            await self.finish(played, target)
            history += conversations.as_messages(turn.input, reply.answer)
            earlier_chat_ids = earlier_chat_ids | set(played.chat_ids)
        return played_turns

    async def finish(self, turn: PlayedTurn, target: Target) -> None:
        """Fill in a turn's chats, and its answer if the target did not return one."""
        if not target.records_in_process and not turn.reply.unreachable:
            await asyncio.sleep(_COMMIT_SECONDS)  # the turn may have made more chats than the first
        await asyncio.to_thread(self._read_chats_and_answer, turn)

    def _read_chats_and_answer(self, turn: PlayedTurn) -> None:
        with snapshot_or_empty(self._path) as store:
            in_trace = lookup.statuses(store, turn.trace_id)
            turn.chat_ids = [row_id for row_id in in_trace if row_id not in turn.earlier_chat_ids]
            chats = loading.read_chats(store, turn.chat_ids)
            requests = [chat for chat in chats if chat.parent_chat_id is None]
        answers = [chat.assistant_message for chat in requests if chat.assistant_message]
        if turn.reply.answer is None and answers:
            turn.reply.answer = answers[-1]

    async def _ask_and_wait(
        self,
        target: Target,
        turn_input: Any,
        headers: dict[str, str],
        trace_id: str,
        earlier_chat_ids: set[int],
    ) -> TargetReply:
        """Send one input, and wait until the store has its chats and all of them have ended."""
        started = timestamp(time.time_ns())
        reply = None
        statuses: list[str] = []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._timeout_seconds):
                reply = await target.ask(turn_input, headers, self._timeout_seconds)
                if reply.failure:
                    return reply
                while True:
                    statuses = await asyncio.to_thread(self._statuses, trace_id, earlier_chat_ids)
                    if statuses:
                        self._has_seen_a_chat = True
                        if "running" not in statuses:
                            return reply
                    elif target.records_in_process:
                        return TargetReply(failure=_NOTHING_CAPTURED)
                    await asyncio.sleep(_POLL_SECONDS)

        waited = f"{self._timeout_seconds:g} s"
        if reply is None:
            return TargetReply(failure=f"it had not answered after {waited}")
        if statuses:
            return TargetReply(failure=f"its chat had not finished after {waited}")
        reply.failure = self._explain_missing_chat(started, waited)
        return reply

    def _statuses(self, trace_id: str, earlier_chat_ids: set[int]) -> list[str]:
        """Return the status of each chat that the current turn has made so far."""
        with snapshot_or_empty(self._path) as store:
            in_trace = lookup.statuses(store, trace_id)
        return [status for row_id, status in in_trace.items() if row_id not in earlier_chat_ids]

    def _explain_missing_chat(self, started: str, waited: str) -> str:
        """Say why an application answered without recording a chat in the scenario's trace.

        If no attempt has recorded one either, this also sets `reason_to_give_up`.
        """
        if self._has_seen_a_chat:
            return (
                f"the application answered, but recorded no chat for this scenario within {waited}"
            )
        with snapshot_or_empty(self._path) as store:
            has_other_chats = bool(sessions.names(store, 1, Period(since=started)))
        if has_other_chats:
            self.reason_to_give_up = (
                "the application records chats, but not in the HTTP request's trace; "
                "use continue_trace(request.headers), "
                "or OpenTelemetry's instrumentation for its framework"
            )
        else:
            self.reason_to_give_up = (
                "the application is up, but not recording: "
                f"no chat reached {without_password(self._path)} within {waited}; "
                "start it with OTEL_AGENT_ENABLED=1 and the same store"
            )
        return self.reason_to_give_up
