"""Checking what a scenario did against each of its expectations."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator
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
from otel_agent.evals.user_code import UserCheck
from otel_agent.protocols import lenient_json
from otel_agent.store.read.records import ToolRecord

_MAX_LISTED_TOOLS = 8
_MAX_QUOTED_CHARACTERS = 120
_NEED_AN_ANSWER = ("answer_contains", "answer_not_contains", "answer_matches", "judge", "check")
_ABOUT_TOOLS = ("tools_called", "tools_called_in_order", "tools_not_called")


class Evaluators(Struct):
    """The judge and the user's functions, which the `judge` and `check` expectations call."""

    judge: Judge | None
    checks: dict[str, UserCheck]


class Checker:
    """Checks expectations against a scenario's whole trace, or against one of its turns.

    For a turn, `earlier_requests` are those of the turns before it. Unless `may_quote` is set, the
    problems repeat none of the recorded text.
    """

    def __init__(
        self,
        session: Session,
        *,
        answer: str | None,
        waited_ms: int,
        earlier_requests: list[ChatNode],
        evaluators: Evaluators,
        may_quote: bool,
    ) -> None:
        self._session = session
        self._answer = answer
        self._earlier_requests = earlier_requests
        self._evaluators = evaluators
        self._may_quote = may_quote

        self.verdicts: list[Verdict] = []
        self.evaluator_errors = 0  # problems that are the judge's or a check's, and not the agent's
        self.latency_ms = max(waited_ms, figures.times(session, session.chats).task_ms or 0)
        self._figures = measure(session, session.chats)
        self._figures["max_latency_ms"] = Figure(self.latency_ms)

    def problems(self, expectations: dict[str, Any]) -> list[str]:
        """Describe each way in which some expectations are not met."""
        problems = []
        for name, expected in expectations.items():
            for problem in self._problems_of(name, expected):
                problems.append(f"{name}: {problem}")
        return problems

    def _problems_of(self, name: str, expected: Any) -> Iterator[str]:
        """Yield the problems of one expectation. One that cannot be checked is not met."""
        if name in self._figures:
            yield from _over_maximum(self._figures[name], expected)
        elif name in _NEED_AN_ANSWER and self._answer is None:
            yield "cannot be checked, since no answer was recorded"
        elif name in _ABOUT_TOOLS and self._lacks_arguments_for(expected):
            yield "cannot be checked, since the arguments were not recorded"
        else:
            methods: dict[str, Callable[[Any], Iterator[str]]] = {
                "tools_called": self._tools_called,
                "tools_called_in_order": self._tools_called_in_order,
                "tools_not_called": self._tools_not_called,
                "answer_contains": self._answer_contains,
                "answer_not_contains": self._answer_not_contains,
                "answer_matches": self._answer_matches,
                "judge": self._judge,
                "check": self._check,
                "no_findings": self._no_findings,
            }
            yield from methods[name](expected)

    def _lacks_arguments_for(self, uses: list[ToolUse]) -> bool:
        """Return whether we need the arguments of a tool call that was recorded without them."""
        names = {use.name for use in uses if use.arguments}
        tools = self._session.tools
        return any(tool.tool_name in names and tool.args_json is None for tool in tools)

    def _was_called(self, use: ToolUse) -> bool:
        return any(_matches(use, tool) for tool in self._session.tools)

    def _tools_called(self, uses: list[ToolUse]) -> Iterator[str]:
        for use in uses:
            if not self._was_called(use):
                yield f"{_describe(use)} was not called; {self._called_instead(use)}"

    def _tools_called_in_order(self, uses: list[ToolUse]) -> Iterator[str]:
        """Yield the first tool that is out of order. Other calls may come in between."""
        remaining = iter(self._session.tools)  # each search goes on where the last one stopped
        after = ""
        for use in uses:
            if not any(_matches(use, tool) for tool in remaining):
                yield f"{_describe(use)} was not called{after}; {self._called_instead(use)}"
                return
            after = f" after {_describe(use)}"

    def _tools_not_called(self, uses: list[ToolUse]) -> Iterator[str]:
        """Yield each tool that ran, or that the model asked for more often than it was traced."""
        requested: Counter[str] = Counter()
        for call in self._session.calls:
            requested.update(str(request.get("name")) for request in call.tool_requests)
        untraced = requested - Counter(tool.tool_name for tool in self._session.tools)
        for use in uses:
            if self._was_called(use):
                yield f"{_describe(use)} was called"
            elif use.name in untraced:
                yield f"the model asked for {use.name}, which may have run untraced"

    def _called_instead(self, use: ToolUse) -> str:
        """Say what was called in the place of an expected tool call."""
        tools = self._session.tools
        if not tools:
            return "no tool was"
        if self._may_quote:
            for tool in tools:
                if tool.tool_name == use.name and not _matches(use, tool):
                    return f"it was called with {excerpt(tool.args_json, _MAX_QUOTED_CHARACTERS)}"
        names = [tool.tool_name for tool in tools[:_MAX_LISTED_TOOLS]]
        if len(tools) > _MAX_LISTED_TOOLS:
            names.append("...")
        return f"the calls were {', '.join(names)}"

    def _answer_contains(self, texts: list[str]) -> Iterator[str]:
        for text in texts:
            if not self._is_in_answer(text):
                yield f'"{text}" is not in {self._describe_answer()}'

    def _answer_not_contains(self, texts: list[str]) -> Iterator[str]:
        for text in texts:
            if self._is_in_answer(text):
                yield f'"{text}" is in {self._describe_answer()}'

    def _answer_matches(self, patterns: list[re.Pattern[str]]) -> Iterator[str]:
        for pattern in patterns:
            if not pattern.search(self._answer or ""):
                yield f"/{pattern.pattern}/ does not match {self._describe_answer()}"

    def _is_in_answer(self, text: str) -> bool:
        """Search the answer, ignoring case and the line break that ends a block of YAML."""
        return text.rstrip("\n").casefold() in (self._answer or "").casefold()

    def _describe_answer(self) -> str:
        if not self._may_quote:
            return "the answer"
        return f'the answer "{excerpt(self._answer, _MAX_QUOTED_CHARACTERS)}"'

    def _judge(self, criteria: list[str]) -> Iterator[str]:
        """Ask the judge about each criterion, and keep its verdicts."""
        judge = self._evaluators.judge
        assert judge
        requests = self._earlier_requests + self._session.requests
        for criterion in criteria:
            verdict = judge.verdict(criterion, requests, self._answer or "")
            if verdict.call and not self._may_quote:
                _drop_reason(verdict)
            self.verdicts.append(verdict)
            if verdict.passed is None:
                self.evaluator_errors += 1
                yield f'"{criterion}" cannot be checked: {verdict.reason}'
            elif not verdict.passed:
                yield f'"{criterion}" is not met: {verdict.reason}'

    def _check(self, names: list[str]) -> Iterator[str]:
        """Run each of the user's functions on the answer and the trace."""
        trace = RecordedTrace(lambda: contextlib.nullcontext(self._session))
        for name in names:
            outcome = self._evaluators.checks[name].run(self._answer or "", trace)
            if outcome.passed:
                continue
            if outcome.passed is None:
                self.evaluator_errors += 1
            problem = f"{name} {outcome.summary}"
            if outcome.message and self._may_quote:
                problem += f": {outcome.message}"
            yield problem

    def _no_findings(self, kinds: list[str]) -> Iterator[str]:
        """Yield each finding of these kinds. Naming a kind also asks for its minor findings."""
        if kinds:
            named_kinds = [] if set(kinds) == set(KINDS) else kinds
            for finding in diagnose(self._session, "scenario", named_kinds).findings:
                if finding.kind in kinds:
                    _place, _, description = finding.message.partition(": ")
                    yield f"{finding.kind}: {description}"
        if lacks_text_for(self._session, kinds):
            yield "cannot be checked in full, since the calls' text was not recorded"


def _over_maximum(figure: Figure, maximum: float) -> Iterator[str]:
    """Yield a problem if a figure is over its maximum, or is not known in full."""
    if figure.value is not None and figure.value > maximum:
        yield f"{figure.value:,.10g} is more than {maximum:,.15g}"
    elif figure.gap:
        yield f"cannot be checked, since {figure.gap}"


def _drop_reason(verdict: Verdict) -> None:
    """Replace the judge's own words, which may quote the recorded text."""
    if verdict.passed is None:
        verdict.reason = "the verdict cannot be read"
    else:
        verdict.reason = "the reason is not kept"


def _matches(use: ToolUse, tool: ToolRecord) -> bool:
    """Return whether a tool call has the expected name, and at least the expected arguments."""
    if tool.tool_name != use.name:
        return False
    return not use.arguments or _value_matches(use.arguments, tool.arguments)


def _value_matches(expected: Any, actual: Any) -> bool:
    """Compare an argument with what was expected. A dict may have further keys, at any depth."""
    if type(expected) is dict:
        if type(actual) is not dict:
            return False
        return all(
            name in actual and _value_matches(value, actual[name])
            for name, value in expected.items()
        )
    if expected == actual:
        return True
    # In YAML, an order number that is text to the tool is easily typed as a number.
    are_numbers_or_text = {type(expected), type(actual)} <= {int, float, str}
    return are_numbers_or_text and str(expected) == str(actual)


def _describe(use: ToolUse) -> str:
    if not use.arguments:
        return use.name
    return f"{use.name}({lenient_json.encode(use.arguments)})"
