"""Working out the tokens of each new part of a prompt from the usage of its call.

The parts that earlier calls sent have their sizes already. So what the call was billed beyond them
is the size of the new ones. The model's own reply is as large as the output that it came from, and
estimates divide only the rest. What no recorded text can account for is hidden.
"""

from typing import NamedTuple

from otel_agent.analysis.profile.estimates import Estimate
from otel_agent.analysis.profile.prompts import (
    ASSISTANT,
    ATTACHMENT,
    FRAMING_TOKENS,
    USER,
    Hidden,
    Part,
    Prompt,
)
from otel_agent.store.read.records import CallRecord

_MAX_DRIFT_TOKENS = 32  # between two calls that send the same
# Where a request is known to hide input, texts may exceed their estimate only by this much.
_USUAL_ERROR = 1.3
# Only in these does a provider commonly bill the reasoning of earlier replies again.
_PROTOCOLS_THAT_RESEND_REASONING = (
    "anthropic-messages",
    "bedrock-converse",
    "gemini",
    "genai",
    "openai-responses",
)


class NewPart(NamedTuple):
    """Holds a part that is yet to get its size."""

    part: Part
    estimate: Estimate


class Earlier(NamedTuple):
    """Holds the call that a call goes on from."""

    call: CallRecord
    prompt: Prompt


class Request(NamedTuple):
    """Holds what is known about a call's input before it is sized."""

    call: CallRecord
    new_parts: list[NewPart]  # in their order
    known_tokens: int  # of all its other parts
    earlier: Earlier | None
    unseen_at_the_start: int | None  # of the first call with this head, if this call starts anew
    hides_input: bool  # it names something that the provider adds, such as a stored prompt


class HiddenTokens(NamedTuple):
    """Holds the hidden tokens of a prompt, as its fields of the same names do."""

    carried: Hidden = Hidden()
    added: Hidden = Hidden()

    @property
    def tokens(self) -> int:
        return self.carried.tokens + self.added.tokens


def size_by_estimate(new_parts: list[NewPart]) -> None:
    """Give each part its likely size."""
    for part, estimate in new_parts:
        part.tokens = round(estimate.likely)


def size_by_usage(request: Request) -> HiddenTokens:
    """Give each new part of a request its size, and return what is hidden in its prompt."""
    reply = _size_the_reply(request)
    others = [new for new in request.new_parts if new not in reply]
    room = (request.call.all_input or 0) - request.known_tokens
    room -= sum(new.part.tokens for new in reply)
    estimate = Estimate.sum([new.estimate for new in others])
    reasoning = _reasoning_of_the_reply(request)

    choices = _ways_to_hide(request, reasoning)
    hidden = min(choices, key=lambda choice: abs(room - choice.tokens - estimate.likely))
    left = room - hidden.tokens
    if left > _most(request, estimate):
        excess = left - round(estimate.likely)
        hidden = _with_excess(request, hidden, excess, reasoning)
    elif left < estimate.least:
        hidden = _with_less(hidden, round(estimate.likely) - left)
    left = room - hidden.tokens
    if left >= len(others):
        _share_out(others, left)
    else:  # the provider has left out something old, and the usage says nothing of what is new
        size_by_estimate(others)
    return hidden


def _most(request: Request, estimate: Estimate) -> float:
    """Return the most tokens that the new parts of a request can have."""
    has_attachment = any(new.part.source.kind == ATTACHMENT for new in request.new_parts)
    if request.hides_input and not has_attachment:
        return estimate.likely * _USUAL_ERROR + _MAX_DRIFT_TOKENS
    return estimate.most + _MAX_DRIFT_TOKENS


def _last_reply(request: Request) -> list[NewPart]:
    """Return the new parts of the last reply that a request sends back."""
    reply: list[NewPart] = []
    for new in reversed(request.new_parts):
        if new.part.source.kind == ASSISTANT:
            reply.append(new)
        elif reply:
            break
    return reply


def _size_the_reply(request: Request) -> list[NewPart]:
    """Size the resent reply by the output that it came from. Return its parts if that worked."""
    reply = _last_reply(request)
    if request.earlier is None or len(reply) in (0, len(request.new_parts)):
        return []
    earlier = request.earlier.call
    visible = (earlier.output_tokens or 0) - (earlier.reasoning_tokens or 0)
    tokens = visible + FRAMING_TOKENS
    estimate = Estimate.sum([new.estimate for new in reply])
    # The program may have shortened the reply, and some providers count reasoning as plain output.
    if not estimate.least <= tokens <= estimate.most:
        return []
    _share_out(reply, tokens)
    return reply


def _reasoning_of_the_reply(request: Request) -> int:
    """Count the output tokens of the earlier call that are not in its reply as it was resent."""
    reply = _last_reply(request)
    if request.earlier is None or not reply:
        return 0
    earlier = request.earlier.call
    if earlier.reasoning_tokens:
        return earlier.reasoning_tokens
    estimate = Estimate.sum([new.estimate for new in reply])
    output = earlier.output_tokens or 0
    if output <= estimate.most:
        return 0
    return output - round(estimate.likely)


def _ways_to_hide(request: Request, reasoning: int) -> list[HiddenTokens]:
    """Return what a prompt may hide, given the earlier calls. The likeliest comes first."""
    choices = []
    if request.earlier:
        prompt = request.earlier.prompt
        carried = prompt.hidden
        choices.append(HiddenTokens(carried))
        if reasoning and request.call.protocol in _PROTOCOLS_THAT_RESEND_REASONING:
            choices.append(HiddenTokens(carried, added=Hidden(reasoning=reasoning)))
        # A provider drops old reasoning when the user speaks again.
        if any(new.part.source.kind == USER for new in request.new_parts):
            choices.append(HiddenTokens(carried._replace(reasoning=0)))
        # What the provider's own tools found may have been for that one call.
        choices.append(HiddenTokens(carried._replace(unseen=prompt.carried.unseen)))
    if request.unseen_at_the_start is not None:
        choices.append(HiddenTokens(Hidden(unseen=request.unseen_at_the_start)))
    return choices or [HiddenTokens()]


def _with_excess(
    request: Request, hidden: HiddenTokens, excess: int, reasoning: int
) -> HiddenTokens:
    """Hide more tokens: first the reasoning of the last reply, and the rest as unseen."""
    if request.earlier is None:  # such as a system prompt, which comes first
        return HiddenTokens(hidden.carried.plus(Hidden(unseen=excess)))
    resent = min(excess, reasoning - hidden.added.reasoning)
    more = Hidden(unseen=excess - resent, reasoning=resent)
    return HiddenTokens(hidden.carried, hidden.added.plus(more))


def _with_less(hidden: HiddenTokens, shortfall: int) -> HiddenTokens:
    """Hide fewer tokens. The reasoning goes first."""
    carried = hidden.carried.plus(hidden.added)
    of_reasoning = min(shortfall, carried.reasoning)
    of_unseen = min(shortfall - of_reasoning, carried.unseen)
    return HiddenTokens(Hidden(carried.unseen - of_unseen, carried.reasoning - of_reasoning))


def _share_out(new_parts: list[NewPart], tokens: int) -> None:
    """Divide some tokens among parts. Attachments take what the texts are unlikely to have."""
    attachments = [new for new in new_parts if new.part.source.kind == ATTACHMENT]
    texts = [new for new in new_parts if new.part.source.kind != ATTACHMENT]
    in_texts = sum(round(new.estimate.likely) for new in texts)
    if attachments and tokens > in_texts:
        size_by_estimate(texts)
        _share_by_estimates(attachments, tokens - in_texts)
    else:
        _share_by_estimates(new_parts, tokens)


def _share_by_estimates(new_parts: list[NewPart], tokens: int) -> None:
    """Divide some tokens in proportion to the estimates, and lose none to rounding."""
    whole = sum(new.estimate.likely for new in new_parts)
    estimated = 0.0
    given = 0
    for part, estimate in new_parts:
        estimated += estimate.likely
        part.tokens = round(tokens * estimated / whole) - given
        given += part.tokens
