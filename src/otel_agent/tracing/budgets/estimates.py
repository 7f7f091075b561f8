"""What a call counts against a limit before its usage is known, or when that never comes."""

import math
import re
from typing import TYPE_CHECKING, NamedTuple

from otel_agent.protocols import lenient_json, request_options
from otel_agent.protocols.endpoints.usage import WITHOUT_OUTPUT
from otel_agent.protocols.types import Charge, Request, Response, Usage
from otel_agent.tracing.budgets.amounts import Amount, Estimate, Spending

if TYPE_CHECKING:  # it is slow to import
    from otel_agent.pricing.prices import Prices

_CHARACTERS_PER_TOKEN = 4
_DENSEST_INPUT = 1.5  # code and other scripts have so many times the tokens of English
# A file in Base64, such as `,iVBORw0KGgo...` in a data URL. It is not billed by its characters.
_ENCODED_FILE = re.compile(rb'[",][A-Za-z0-9+/=_-]{1000,}')

# These are tokens of output, and hold until a model has answered once.
_ASSUMED_OUTPUT = 1000  # if the request states no maximum
_MAX_ASSUMED_OUTPUT = 4096  # a higher maximum says little about the answer
_FIRST_MAX_OUTPUT = 8192

# After that, an answer is assumed to be at most twice the longest so far, or this long.
_MIN_MAX_OUTPUT = 1024
_MAX_MODELS = 10_000


class RequestSize(NamedTuple):
    """What a request says about its tokens."""

    input: int
    max_output: int | None  # of each choice
    choices: int


def size_of(request: Request) -> RequestSize:
    """Estimate a request's input tokens, and read how much output it allows."""
    tokens = len(_ENCODED_FILE.sub(b"", request.body)) // _CHARACTERS_PER_TOKEN
    if request.protocol.operation in WITHOUT_OUTPUT:
        return RequestSize(tokens, max_output=0, choices=1)
    options = request_options.attributes(request.body)
    max_output = options.get("gen_ai.request.max_tokens", 0)
    if max_output <= 0:
        max_output = None
    choices = max(1, options.get("gen_ai.request.choice.count", 1))
    return RequestSize(tokens, max_output, choices)


class _Model(NamedTuple):
    """A model as a request names it."""

    provider: str
    name: str | None


class _History(NamedTuple):
    """What the calls to one model have shown."""

    served_model: str | None = None
    mean_output: float = 0
    max_output: int = _FIRST_MAX_OUTPUT
    latest: Amount | None = None

    def likely_usage(self, size: RequestSize) -> Usage:
        """Estimate the tokens of a call whose answer we have not seen."""
        if self.latest:
            output = round(self.mean_output)
        elif size.max_output is None:
            output = _ASSUMED_OUTPUT
        else:
            output = _MAX_ASSUMED_OUTPUT
        if size.max_output is not None:
            output = min(output, size.max_output)
        return Usage(size.input, output * size.choices)

    def highest_usage(self, size: RequestSize) -> Usage:
        """Estimate the most tokens that a call may use."""
        output = size.max_output
        if output is None:
            output = self.max_output
        return Usage(round(size.input * _DENSEST_INPUT), output * size.choices)

    def with_call(self, output: int, amount: Amount) -> "_History":
        """Return the history after one more call, which wrote `output` tokens."""
        max_output = max(2 * output, _MIN_MAX_OUTPUT)
        mean_output: float = output
        if self.latest is not None:
            max_output = max(max_output, self.max_output)
            mean_output = 0.9 * self.mean_output + 0.1 * output  # a moving average
        return _History(self.served_model, mean_output, max_output, latest=amount)


class Estimator:
    """Estimates calls from their requests, and from the earlier calls to the same model."""

    def __init__(self, prices: "Prices") -> None:
        self._prices = prices
        self._histories: dict[_Model, _History] = {}
        self._unpriced_reasons: dict[_Model, str] = {}

    def before(
        self, provider: str, model_name: str | None, size: RequestSize, now_ns: int
    ) -> Estimate:
        """Estimate a call that is about to start."""
        model = _Model(provider, model_name)
        history = self._histories.get(model, _History())
        likely = self._amount(model, history, history.likely_usage(size), now_ns)
        most = self._amount(model, history, history.highest_usage(size), now_ns)
        if most.cost_usd is None:
            # The call then runs alone, and its response may name a model that has a price.
            most = Amount(math.inf, most.tokens)
        elif history.latest:
            # A request does not show its images, or a history that the provider keeps.
            most = Amount(
                cost_usd=max(most.cost_usd, history.latest.cost_usd or 0),
                tokens=max(most.tokens, history.latest.tokens),
            )
        return Estimate(likely, most, self._unpriced_reasons.get(model))

    def after(
        self, provider: str, request: Request, response: Response, cost: float | None, at_ns: int
    ) -> Spending:
        """Return what a call that has ended counts for. `cost` is its real cost, if known."""
        model = _Model(provider, request.model)
        history = self._histories.get(model, _History())
        history = history._replace(served_model=response.model or history.served_model)
        usage = _usage_to_count(request, response, history)
        amount = self._amount(model, history, usage, at_ns)
        if cost is not None:
            amount = Amount(cost, amount.tokens)

        has_whole_usage = response.usage is not None and response.usage.output is not None
        has_whole_usage = has_whole_usage or _has_no_tokens(response)
        if has_whole_usage:
            history = history.with_call(usage.output or 0, amount)
        if len(self._histories) < _MAX_MODELS or model in self._histories:
            self._histories[model] = history

        unpriced_reason = None
        if cost is None and _has_no_tokens(response):
            unpriced_reason = _advice_per_call(provider, request.model or response.model)
        elif amount.cost_usd is None and _has_answered(response):
            unpriced_reason = self.note_unpriced(provider, request.model, response.model, at_ns)
        elif cost is None and any(charge.units for charge in response.charges):
            unpriced_reason = _advice(
                provider, response.model or request.model, lack="a price for its audio or images"
            )
        is_estimate = cost is None or not has_whole_usage
        return Spending(amount, is_estimate, unpriced_reason)

    def note_unpriced(
        self, provider: str, model_name: str | None, served_model: str | None, at_ns: int
    ) -> str | None:
        """Remember a model whose call had an unknown cost, and return what the user must do.

        Return None if the model has a price after all.
        """
        model = _Model(provider, model_name)
        if self._price(model, served_model, Usage(1, 1), at_ns) is not None:
            return None
        advice = _advice(provider, model_name or served_model, lack="a price")
        if len(self._unpriced_reasons) < _MAX_MODELS:
            self._unpriced_reasons[model] = advice
        return advice

    def _amount(self, model: _Model, history: _History, usage: Usage, at_ns: int) -> Amount:
        """Return the cost and the tokens of this usage."""
        tokens = usage.input + (usage.output or 0)
        cost = self._price(model, history.served_model, usage, at_ns)
        latest = history.latest
        if cost is None and latest and latest.cost_usd is not None:
            # Its provider states each cost, or its price is not for tokens.
            cost = latest.cost_usd
            if latest.tokens:
                cost *= tokens / latest.tokens
        return Amount(cost, tokens)

    def _price(
        self, model: _Model, served_model: str | None, usage: Usage, at_ns: int
    ) -> float | None:
        response = Response(model=served_model, charges=[Charge(usage)])
        return self._prices.quote(model.provider, model.name, response, at_ns).cost


def _has_answered(response: Response) -> bool:
    """Whether the response shows that a model ran."""
    return bool(response.model or response.usage or response.text)


def _has_no_tokens(response: Response) -> bool:
    """Whether the call is billed for something else, such as an image or a minute of audio."""
    return any(not charge.has_tokens for charge in response.charges)


def _usage_to_count(request: Request, response: Response, history: _History) -> Usage:
    """Return the call's usage, with an estimate for whatever part the provider did not report."""
    if _has_no_tokens(response):
        return Usage(0, 0)
    if not _has_answered(response) and not response.tool_requests:
        # After a timeout, for example, the provider goes on and bills a whole answer.
        return history.likely_usage(size_of(request))
    if response.usage is None:
        return Usage(size_of(request).input, _tokens_written(response))
    if response.usage.output is None:
        return Usage(response.usage.input, _tokens_written(response))
    return response.usage


def _tokens_written(response: Response) -> int:
    """Estimate the output tokens of a response from its length."""
    arguments = sum(len(tool.arguments) for tool in response.tool_requests)
    return (len(response.text) + len(response.reasoning) + arguments) // _CHARACTERS_PER_TOKEN


def _advice(provider: str, model: str | None, *, lack: str) -> str:
    """Return the message that tells the user how to give a model its price."""
    name = lenient_json.encode(model or "*")
    return (
        f"its cost limit cannot be kept, because {model or 'a model'} at {provider} lacks {lack}. "
        "Add these lines to otel-agent.toml, in USD per million tokens, with 0 for a free model:\n"
        f"[prices.{name}]\ninput = 0\noutput = 0"
    )


def _advice_per_call(provider: str, model: str | None) -> str:
    """Return the message for a call whose response counts nothing that we have a price for."""
    cause = f"its cost limit cannot be kept, because the cost of a call to {model or 'a model'}"
    if model is None:
        return f"{cause} at {provider} is unknown. Name the model in the request."
    return (
        f"{cause} at {provider} is unknown. "
        "Add these lines to otel-agent.toml, with what one call costs in USD:\n"
        f"[prices.{lenient_json.encode(model)}]\nper_call = 0.04"
    )
