"""Reads the options of a request that the GenAI conventions have attributes for."""

from typing import Any, NamedTuple

import msgspec

from otel_agent.protocols import lenient_json


class _Option(NamedTuple):
    """Names the attribute that an option becomes, and the type of its value."""

    attribute: str
    value_type: type


_TEMPERATURE = _Option("gen_ai.request.temperature", float)
_TOP_P = _Option("gen_ai.request.top_p", float)
_SEED = _Option("gen_ai.request.seed", int)
_CHOICE_COUNT = _Option("gen_ai.request.choice.count", int)
_MAX_TOKENS = _Option("gen_ai.request.max_tokens", int)

# Each option, in the spelling of every protocol
_OPTIONS = {
    "temperature": _TEMPERATURE,
    "top_p": _TOP_P,
    "topP": _TOP_P,
    "seed": _SEED,
    "random_seed": _SEED,
    "n": _CHOICE_COUNT,
    "candidateCount": _CHOICE_COUNT,
    "max_tokens": _MAX_TOKENS,
    "max_completion_tokens": _MAX_TOKENS,
    "max_output_tokens": _MAX_TOKENS,
    "maxOutputTokens": _MAX_TOKENS,
    "maxTokens": _MAX_TOKENS,
    "num_predict": _MAX_TOKENS,
}
# The objects in which some protocols group their options
_GROUPS = ("generationConfig", "generation_config", "inferenceConfig", "options")
_TOP_LEVEL_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_INT64_LIMIT = 1 << 63


def attributes(body: bytes) -> dict[str, Any]:
    """Return the span attributes for the options in a request body of any protocol."""
    given = _given_options(body)
    found = {}
    for spelling in given.keys() & _OPTIONS.keys():
        option = _OPTIONS[spelling]
        value = given[spelling]
        if type(value) in (int, option.value_type) and abs(value) < _INT64_LIMIT:
            found[option.attribute] = option.value_type(value)
    return found


def _given_options(body: bytes) -> lenient_json.Object:
    """Decode the fields that may be options. The long ones, such as messages, stay undecoded."""
    given = {}
    fields = lenient_json.decode_as(_TOP_LEVEL_FIELDS, body) or {}
    for name, value in fields.items():
        if name in _OPTIONS:
            given[name] = lenient_json.decode(value)
        elif name in _GROUPS:
            given |= lenient_json.obj(lenient_json.decode(value))
    return given
