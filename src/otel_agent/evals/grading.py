"""Grading one attempt at a scenario: its figures, its problems and its verdict."""

from msgspec import Struct

from otel_agent.analysis.session import figures
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.evals.dataset import Expectations, Scenario
from otel_agent.evals.expectations import Checker, Evaluators
from otel_agent.evals.judge import Verdict
from otel_agent.evals.scenario_runs import Result
from otel_agent.evals.turns import PlayedTurn
from otel_agent.store.db.snapshots import snapshot_or_empty
from otel_agent.store.read import loading


class _Part(Struct):
    """One turn or the whole scenario, with what is expected of it."""

    turn: int | None  # its number, if it is one of a conversation
    session: Session
    checker: Checker
    expectations: Expectations

    def warnings(self) -> list[str]:
        texts = self.checker.problems(self.expectations.soft)
        return [_turn_prefix(self.turn) + text for text in texts]


class Grader:
    """Grades attempts by what the store holds of them.

    Unless `may_quote` is set, the problems repeat none of the recorded text.
    """

    def __init__(self, path: str, evaluators: Evaluators, *, may_quote: bool) -> None:
        self._path = path
        self._evaluators = evaluators
        self._may_quote = may_quote

    def grade(self, scenario: Scenario, turns: list[PlayedTurn], result: Result) -> list[Verdict]:
        """Fill in the result of an attempt, and return the judge's verdicts.

        If the target failed or nothing was recorded, the result's verdict stays "error".
        """
        last_reply = turns[-1].reply
        result.answer = last_reply.answer
        is_conversation = len(scenario.turns) > 1
        if is_conversation:
            result.turn_answers = [turn.reply.answer for turn in turns]
        if last_reply.failure:
            _add_problem(result, len(turns) if is_conversation else None, last_reply.failure)

        with snapshot_or_empty(self._path) as store:
            trace = Session(store, "", loading.read_trace(store, result.trace_id))
            if not trace.chats:
                return []
            waited_ms = sum(turn.reply.ms for turn in turns)
            checker = self._checker(trace, last_reply.answer, waited_ms, earlier_requests=[])
            _fill_in_figures(result, trace, latency_ms=checker.latency_ms)
            if last_reply.failure:
                return []

            parts = self._turn_parts(scenario, turns, trace)
            for part in parts:
                problem = _bad_ending(part.session)
                if problem:
                    _add_problem(result, part.turn, problem)
            parts.append(_Part(None, trace, checker, scenario.expectations))
            return _check_expectations(parts, result)

    def _turn_parts(
        self, scenario: Scenario, turns: list[PlayedTurn], trace: Session
    ) -> list[_Part]:
        """Return a part for each turn, which sees only the chats that the turn made."""
        parts = []
        earlier_requests: list[ChatNode] = []
        for number, (turn, played) in enumerate(zip(scenario.turns, turns, strict=True), 1):
            session = trace
            if len(turns) > 1:
                rows = loading.read_with_steps(trace.store, played.chat_ids)
                session = Session(trace.store, "", rows)
            checker = self._checker(session, played.reply.answer, played.reply.ms, earlier_requests)
            turn_number = number if len(turns) > 1 else None
            parts.append(_Part(turn_number, session, checker, turn.expectations))
            earlier_requests = earlier_requests + session.requests
        return parts

    def _checker(
        self, session: Session, answer: str | None, waited_ms: int, earlier_requests: list[ChatNode]
    ) -> Checker:
        return Checker(
            session,
            answer=answer,
            waited_ms=waited_ms,
            earlier_requests=earlier_requests,
            evaluators=self._evaluators,
            may_quote=self._may_quote,
        )


def _turn_prefix(turn: int | None) -> str:
    return f"turn {turn}: " if turn else ""


def _add_problem(result: Result, turn: int | None, problem: str) -> None:
    result.problems.append(_turn_prefix(turn) + problem)
    if turn:
        result.failed_turn = min(turn, result.failed_turn or turn)


def _fill_in_figures(result: Result, trace: Session, latency_ms: int) -> None:
    """Set what an attempt used. A replayed call counts for what it cost when it was recorded."""
    items = figures.billed(trace.chats)
    bill = figures.bill_as_recorded(items)
    result.cost_usd = bill.cost_usd
    result.unpriced_calls = bill.unpriced_calls
    result.total_tokens = figures.Tokens.of(figures.add_up(items)).total
    result.llm_calls = figures.add_up(items).exact_llm_calls
    result.tool_calls = sum(chat.tool_count for chat in trace.chats)
    result.latency_ms = latency_ms


def _bad_ending(session: Session) -> str | None:
    """Describe how a turn went wrong, whatever was expected of it, or return None.

    A limit that stopped a chat and a call that a replay lacked count even if the agent caught them.
    """
    stopped = [chat for chat in session.chats if chat.record.status == "limited"]
    chats = stopped or session.requests
    last = chats[-1].record
    if last.status not in ("ok", "unknown"):
        problem = f"its chat ended as {last.status}"
        if last.status == "running":
            problem = "its chat is running"
        if last.error:
            problem += f": {last.error}"
        return problem
    for call in session.calls:
        if call.error and call.error.startswith("ReplayError"):
            return call.error
    return None


def _check_expectations(parts: list[_Part], result: Result) -> list[Verdict]:
    """Add to a result its problems, its verdict and its warnings. Return the judge's verdicts."""
    for part in parts:
        for problem in part.checker.problems(part.expectations.hard):
            _add_problem(result, part.turn, problem)

    # This comes before the soft expectations, whose errors must not change the verdict.
    evaluator_errors = sum(part.checker.evaluator_errors for part in parts)
    if not result.problems:
        result.verdict = "passed"
    elif len(result.problems) == evaluator_errors:
        result.verdict = "error"
    else:
        result.verdict = "failed"

    verdicts = []
    for part in parts:
        result.warnings += part.warnings()
        verdicts += part.checker.verdicts
    return verdicts
