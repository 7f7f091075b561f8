"""The options of a request that the GenAI conventions have attributes for, in any protocol's spelling."""

from typing import Any

import msgspec

from otel_agent.protocols import lenient_json

# Attribute: its type, and its spellings
_OPTIONS: dict[str, tuple[type, tuple[str, ...]]] = {
    "gen_ai.request.temperature": (float, ("temperature",)),
    "gen_ai.request.top_p": (float, ("top_p", "topP")),
    "gen_ai.request.seed": (int, ("seed", "random_seed")),
    "gen_ai.request.choice.count": (int, ("n", "candidateCount")),
    "gen_ai.request.max_tokens": (
        int,
        (
            "max_tokens",
            "max_completion_tokens",
            "max_output_tokens",
            "maxOutputTokens",
            "maxTokens",
            "num_predict",
        ),
    ),
}
_BY_SPELLING = {
    spelling: (key, kind) for key, (kind, spellings) in _OPTIONS.items() for spelling in spellings
}
_GROUPS = ("generationConfig", "generation_config", "inferenceConfig", "options")
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])


def attributes(body: bytes) -> dict[str, Any]:
    given, found = {}, {}
    for name, value in (lenient_json.decode_as(_FIELDS, body) or {}).items():
        if name in _BY_SPELLING:
            given[name] = lenient_json.decode(value)
        elif name in _GROUPS:
            given |= lenient_json.obj(lenient_json.decode(value))
    for name in given.keys() & _BY_SPELLING.keys():
        key, kind = _BY_SPELLING[name]
        if type(given[name]) in (int, kind) and abs(given[name]) < 1 << 63:
            found[key] = kind(given[name])
    return found
