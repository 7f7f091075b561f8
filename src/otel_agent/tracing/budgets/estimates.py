"""What a call counts against a limit before its usage is known, or when that never comes."""

import math
import re
from typing import TYPE_CHECKING, NamedTuple

from otel_agent.protocols import lenient_json, request_options
from otel_agent.protocols.types import Charge, Request, Response, Usage
from otel_agent.tracing.budgets.budget import Amount, Estimate, Spending

if TYPE_CHECKING:
    from otel_agent.pricing.prices import Prices

_CHARACTERS_A_TOKEN = 4
_DENSEST_INPUT = 1.5  # code and other scripts have so many times the tokens of English
_ENCODED_FILE = re.compile(rb'[",][A-Za-z0-9+/=_-]{1000,}')  # which is not billed by its characters
# In tokens of output, until a model has answered once
_ASSUMED_OUTPUT = 1000  # if the request states no maximum
_MAX_ASSUMED_OUTPUT = 4096  # a higher maximum says little about the answer
_FIRST_MAX_OUTPUT = 8192

_MIN_MAX_OUTPUT = 1024
_MAX_MODELS = 10_000


class Size(NamedTuple):
    """What a request says about its tokens."""

    input: int
    max_output: int | None  # of each choice
    choices: int


class _History(NamedTuple):
    """What the calls to one model have shown."""

    served_model: str | None = None
    mean_output: float = 0
    max_output: int = _FIRST_MAX_OUTPUT
    latest: Amount | None = None

    def likely_usage(self, size: Size) -> Usage:
        """Estimate the tokens of a call whose answer we have not seen."""
        if self.latest:
            output = round(self.mean_output)
        else:
            output = _ASSUMED_OUTPUT if size.max_output is None else _MAX_ASSUMED_OUTPUT
        if size.max_output is not None:
            output = min(output, size.max_output)
        return Usage(size.input, output * size.choices)


def size_of(request: Request) -> Size:
    options = request_options.attributes(request.body)
    max_output = options.get("gen_ai.request.max_tokens", 0)
    choices = max(1, options.get("gen_ai.request.choice.count", 1))
    tokens = len(_ENCODED_FILE.sub(b"", request.body)) // _CHARACTERS_A_TOKEN
    if request.protocol.operation == "embeddings":
        return Size(tokens, 0, 1)
    return Size(tokens, max_output if max_output > 0 else None, choices)


class Estimator:
    """Estimates calls from their requests, and from the earlier calls to the same model."""

    def __init__(self, prices: "Prices") -> None:
        self._prices = prices
        self._histories: dict[tuple[str, str | None], _History] = {}
        self._unpriced: dict[tuple[str, str | None], str] = {}

    def before(self, provider: str, model: str | None, size: Size, now_ns: int) -> Estimate:
        """Estimate a call that is about to start."""
        history = self._histories.get((provider, model), _History())
        max_output = history.max_output if size.max_output is None else size.max_output
        max_usage = Usage(round(size.input * _DENSEST_INPUT), max_output * size.choices)
        likely = self._amount(provider, model, history, history.likely_usage(size), now_ns)
        most = self._amount(provider, model, history, max_usage, now_ns)
        if most.cost_usd is None:
            most = Amount(
                math.inf, most.tokens
            )  # so it runs alone, and its response may name a model with a price
        elif (
            history.latest
        ):  # a request does not show its images, or a history that the provider keeps
            most = Amount(
                max(most.cost_usd, history.latest.cost_usd or 0),
                max(most.tokens, history.latest.tokens),
            )
        return Estimate(likely, most, self._unpriced.get((provider, model)))

    def after(
        self, provider: str, request: Request, response: Response, cost: float | None, at_ns: int
    ) -> Spending:
        """Return what a call that has ended counts for. `cost` is its real cost, if that is known."""
        key = (provider, request.model)
        history = self._histories.get(key, _History())
        history = history._replace(served_model=response.model or history.served_model)
        usage = response.usage
        is_estimate = usage is None or usage.output is None
        has_run = response.model or response.usage or response.text
        if (
            not has_run and not response.tool_requests
        ):  # as after a timeout, when the provider goes on and bills
            usage = history.likely_usage(size_of(request))
        elif usage is None or usage.output is None:
            usage = Usage(
                usage.input if usage else size_of(request).input, _tokens_written(response)
            )
        amount = self._amount(provider, request.model, history, usage, at_ns)
        if cost is not None:
            amount = Amount(cost, amount.tokens)
        if not is_estimate:
            history = _with_call(history, usage.output or 0, amount)
        if len(self._histories) < _MAX_MODELS or key in self._histories:
            self._histories[key] = history

        unpriced = None
        if amount.cost_usd is None and has_run:
            unpriced = self.note_unpriced(provider, request.model, response.model, at_ns)
        elif cost is None and any(charge.units for charge in response.charges):
            unpriced = _advice(
                provider, response.model or request.model, "a price for its audio or images"
            )
        return Spending(amount, is_estimate or cost is None, unpriced)

    def note_unpriced(
        self, provider: str, model: str | None, served_model: str | None, at_ns: int
    ) -> str | None:
        """Remember a model whose call had an unknown cost, unless it has a price. Return what the user must do."""
        if self._price(provider, model, served_model, Usage(1, 1), at_ns) is not None:
            return None
        advice = _advice(provider, model or served_model, "a price")
        if len(self._unpriced) < _MAX_MODELS:
            self._unpriced[provider, model] = advice
        return advice

    def _amount(
        self, provider: str, model: str | None, history: _History, usage: Usage, at_ns: int
    ) -> Amount:
        tokens = usage.input + (usage.output or 0)
        cost = self._price(provider, model, history.served_model, usage, at_ns)
        latest = history.latest
        if cost is None and latest and latest.cost_usd is not None:  # its provider states each cost
            cost = latest.cost_usd * tokens / max(1, latest.tokens)
        return Amount(cost, tokens)

    def _price(
        self, provider: str, model: str | None, served: str | None, usage: Usage, at_ns: int
    ) -> float | None:
        return self._prices.quote(
            provider, model, Response(model=served, charges=[Charge(usage)]), at_ns
        ).cost


def _tokens_written(response: Response) -> int:
    arguments = sum(len(tool.arguments) for tool in response.tool_requests)
    return (len(response.text) + len(response.reasoning) + arguments) // _CHARACTERS_A_TOKEN


def _with_call(history: _History, output: int, amount: Amount) -> _History:
    max_output = max(2 * output, _MIN_MAX_OUTPUT)
    if history.latest is None:
        return _History(history.served_model, output, max_output, amount)
    mean_output = 0.9 * history.mean_output + 0.1 * output
    return _History(history.served_model, mean_output, max(max_output, history.max_output), amount)


def _advice(provider: str, model: str | None, lack: str) -> str:
    name = lenient_json.encode(model or "*")
    return (
        f"its cost limit cannot be kept, because {model or 'a model'} at {provider} lacks {lack}. "
        "Add these lines to otel-agent.toml, in USD per million tokens, with 0 for a free model:\n"
        f"[prices.{name}]\ninput = 0\noutput = 0"
    )
