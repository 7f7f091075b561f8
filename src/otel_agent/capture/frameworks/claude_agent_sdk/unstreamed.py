"""Recording the usage that Claude Code reports for a prompt beyond the calls that it has streamed.

It streams neither the output count of a sub-agent's calls, nor a sub-agent's last call, nor calls
on the side. Their sum becomes one call, in a chat of its own, so that the bill is whole.
"""

from collections import Counter

from otel_agent.base import attributes as attr
from otel_agent.protocols import BY_NAME
from otel_agent.protocols.lenient_json import Object, count, money, obj
from otel_agent.protocols.types import Charge, Request, Response, Usage
from otel_agent.spans import CallContent
from otel_agent.tracing.call import Call
from otel_agent.tracing.chat_runs import ChatRun
from otel_agent.tracing.endings import Ending
from otel_agent.tracing.state import Recorder

PROTOCOL = BY_NAME["anthropic-messages"]

_FIELDS = {"helper": "unstreamed", "user_message": "What Claude Code counted but did not stream"}
_INPUT = "inputTokens"
_OUTPUT = "outputTokens"
_CACHE_READ = "cacheReadInputTokens"
_CACHE_WRITE = "cacheCreationInputTokens"


class Unstreamed:
    """Keeps the balance of what Claude Code has reported and what we have recorded.

    It is one for all models, since a report may name a model otherwise than its replies do.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.is_expected = False  # there is such usage, of which no report has told yet
        self._recorder = recorder
        self._tokens: Counter[str] = Counter()
        self._cost_usd = 0.0
        # Claude Code's figures are at list prices, so they fit ours only if those are too.
        self._has_list_prices = not recorder.settings.prices

    def note_recorded(self, call: Call, response: Response) -> None:
        usage = response.usage
        if usage is None:
            return
        self._tokens.subtract(
            {
                _INPUT: usage.uncached_input,
                _OUTPUT: usage.output or 0,
                _CACHE_READ: usage.cache_read,
                _CACHE_WRITE: usage.cache_write,
            }
        )
        cost = call.span.recorded.get(attr.COST)
        if cost is None:
            self._has_list_prices = False
        else:
            self._cost_usd -= cost

    def record(self, by_model: Object) -> None:
        """Take the usage since the last report, and record in the current chat what is missing."""
        self.is_expected = False
        for reported in map(obj, by_model.values()):
            for kind in (_INPUT, _OUTPUT, _CACHE_READ, _CACHE_WRITE):
                self._tokens[kind] += count(reported.get(kind)) or 0
            self._cost_usd += money(reported.get("costUSD")) or 0
        missing = +self._tokens  # which keeps the counts above zero
        if not missing:
            return

        usage = Usage(
            input=missing[_INPUT] + missing[_CACHE_READ] + missing[_CACHE_WRITE],
            output=missing[_OUTPUT],
            cache_read=missing[_CACHE_READ],
            cache_write=missing[_CACHE_WRITE],
        )
        model = next(iter(by_model)) if len(by_model) == 1 else None
        response = Response(model=model, usage=usage, charges=[Charge(usage)])
        if self._has_list_prices and self._cost_usd > 0:
            response.stated_cost = round(self._cost_usd, 9)
        self.note_recorded(self._add_call(response), response)

    def record_as_unknown(self) -> None:
        """Mark the bill as incomplete, if there is such usage and no report will come."""
        if self.is_expected:
            self.is_expected = False
            self._add_call(Response())

    def _add_call(self, response: Response) -> Call:
        request = Request(PROTOCOL, b"{}", response.model)
        run = ChatRun.begin(self._recorder, _FIELDS, declared=False)
        with run.open().entered():
            call = Call(self._recorder, request, "anthropic")
            call.start_in_the_past()
            call.finish(CallContent(request, response, b""), Ending())
        run.finish()
        return call
