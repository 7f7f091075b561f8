"""What a scenario did, against what it should have done."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from otel_agent.analysis.findings import KINDS, diagnose, lacks_text_for
from otel_agent.analysis.reports.violations import Figure, measure
from otel_agent.analysis.session import figures
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.analysis.words import excerpt
from otel_agent.evals.dataset import ToolUse
from otel_agent.evals.judge import Judge, Verdict
from otel_agent.evals.recorded_trace import RecordedTrace
from otel_agent.evals.user_code import UsersCheck
from otel_agent.protocols import lenient_json
from otel_agent.store.read.records import ToolRecord

_MAX_NAMED = 8


class Examiners(Struct):
    """What a dataset's `judge` and `check` expectations need."""

    judge: Judge | None
    checks: dict[str, UsersCheck]


class Checker:
    def __init__(
        self,
        session: Session,
        answer: str | None,
        waited_ms: int,
        examiners: Examiners,
        earlier: list[ChatNode],
        *,
        quotes: bool,
    ) -> None:
        """`session` is the scenario's trace, or one turn after the `earlier` requests.

        Without `quotes`, messages repeat none of its text.
        """
        self._session, self._answer, self._quotes = session, answer, quotes
        self._examiners, self._earlier = examiners, earlier
        self.verdicts: list[Verdict] = []
        self.undecided = 0  # problems that are the judge's or a check's, and not the agent's
        self.latency_ms = max(waited_ms, figures.times(session, session.chats).task_ms or 0)
        self.figures = measure(session, session.chats)
        self.figures["max_latency_ms"] = Figure(self.latency_ms)

    def problems(self, expectations: dict[str, Any]) -> list[str]:
        return [
            f"{name}: {problem}"
            for name, wanted in expectations.items()
            for problem in self._of(name, wanted)
        ]

    def _of(self, name: str, wanted: Any) -> Iterator[str]:
        if name in self.figures:
            yield from self._bound(self.figures[name], wanted)
        elif name.startswith(("answer_", "judge", "check")) and self._answer is None:
            yield "cannot be checked, since no answer was recorded"
        elif name.startswith("tools_") and any(
            _lacks_arguments(use, t) for use in wanted for t in self._session.tools
        ):
            yield "cannot be checked, since the arguments were not recorded"
        else:
            yield from getattr(self, f"_{name}")(wanted)

    def _bound(self, figure: Figure, most: float) -> Iterator[str]:
        if figure.value is not None and figure.value > most:
            yield f"{figure.value:,.10g} is more than {most:,.15g}"
        elif figure.gap:
            yield f"cannot be checked, since {figure.gap}"

    def _tools_called(self, wanted: list[ToolUse]) -> Iterator[str]:
        for use in wanted:
            if not any(_fits(use, tool) for tool in self._session.tools):
                yield f"{_describe(use)} was not called; {self._instead(use)}"

    def _tools_called_in_order(self, wanted: list[ToolUse]) -> Iterator[str]:
        rest = iter(self._session.tools)
        for place, use in enumerate(wanted):
            if not any(_fits(use, tool) for tool in rest):
                after = f" after {_describe(wanted[place - 1])}" if place else ""
                yield f"{_describe(use)} was not called{after}; {self._instead(use)}"
                return

    def _tools_not_called(self, unwanted: list[ToolUse]) -> Iterator[str]:
        tools = self._session.tools
        asked = Counter(
            str(request.get("name"))
            for call in self._session.calls
            for request in call.tool_requests
        )
        unanswered = asked - Counter(tool.tool_name for tool in tools)
        for use in unwanted:
            if any(_fits(use, tool) for tool in tools):
                yield f"{_describe(use)} was called"
            elif use.name in unanswered:
                yield f"the model asked for {use.name}, which may have run untraced"

    def _instead(self, use: ToolUse) -> str:
        tools = self._session.tools
        namesakes = [tool for tool in tools if tool.tool_name == use.name and not _fits(use, tool)]
        if namesakes and self._quotes:
            return f"it was called with {excerpt(namesakes[0].args_json, 120)}"
        names = [tool.tool_name for tool in tools[:_MAX_NAMED]] + ["..."] * (
            len(tools) > _MAX_NAMED
        )
        return f"the calls were {', '.join(names)}" if names else "no tool was"

    def _answer_contains(self, texts: list[str]) -> Iterator[str]:
        yield from (f'"{text}" is not in {self._shown()}' for text in texts if not self._has(text))

    def _answer_not_contains(self, texts: list[str]) -> Iterator[str]:
        yield from (f'"{text}" is in {self._shown()}' for text in texts if self._has(text))

    def _answer_matches(self, patterns: list[Any]) -> Iterator[str]:
        missed = [one.pattern for one in patterns if not one.search(self._answer)]
        yield from (f"/{pattern}/ does not match {self._shown()}" for pattern in missed)

    def _has(self, text: str) -> bool:
        return text.rstrip("\n").casefold() in (self._answer or "").casefold()

    def _shown(self) -> str:
        return f'the answer "{excerpt(self._answer, 120)}"' if self._quotes else "the answer"

    def _judge(self, criteria: list[str]) -> Iterator[str]:
        assert self._examiners.judge
        for criterion in criteria:
            verdict = self._examiners.judge.verdict(
                criterion, self._earlier + self._session.requests, self._answer or ""
            )
            if not self._quotes and verdict.call:
                verdict.reason = (
                    "the verdict cannot be read"
                    if verdict.passed is None
                    else "the reason is not kept"
                )
            self.verdicts.append(verdict)
            self.undecided += verdict.passed is None
            if not verdict.passed:
                outcome = "cannot be checked" if verdict.passed is None else "is not met"
                yield f'"{criterion}" {outcome}: {verdict.reason}'

    def _check(self, names: list[str]) -> Iterator[str]:
        trace = RecordedTrace(lambda: contextlib.nullcontext(self._session))
        for name in names:
            passed, how, said = self._examiners.checks[name](self._answer or "", trace)
            self.undecided += passed is None
            if not passed:
                yield f"{name} {how}" + f": {said}" * bool(said and self._quotes)

    def _no_findings(self, kinds: list[str]) -> Iterator[str]:
        named = (
            () if set(kinds) == set(KINDS) else kinds
        )  # whoever names a kind wants its minor findings too
        findings = diagnose(self._session, "scenario", named).findings if kinds else []
        yield from (
            f"{one.kind}: {one.message.partition(': ')[2]}" for one in findings if one.kind in kinds
        )
        if lacks_text_for(self._session, kinds):
            yield "cannot be checked in full, since the calls' text was not recorded"


def _fits(use: ToolUse, tool: ToolRecord) -> bool:
    return tool.tool_name == use.name and (
        not use.arguments or _within(use.arguments, tool.arguments)
    )


def _within(wanted: Any, given: Any) -> bool:
    if type(wanted) is dict:
        return type(given) is dict and all(
            name in given and _within(one, given[name]) for name, one in wanted.items()
        )
    # In YAML, an order number that is text to the tool is easily typed as a number.
    return bool(
        wanted == given
        or ({type(wanted), type(given)} <= {int, float, str} and str(wanted) == str(given))
    )


def _lacks_arguments(use: ToolUse, tool: ToolRecord) -> bool:
    return bool(use.arguments) and tool.tool_name == use.name and tool.args_json is None


def _describe(use: ToolUse) -> str:
    return f"{use.name}({lenient_json.encode(use.arguments)})" if use.arguments else use.name
