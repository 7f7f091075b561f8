"""Finds what an endpoint's response is billed for, wherever its provider puts that."""

import math
from typing import Any

from otel_agent.protocols import gemini_usage, openai_usage
from otel_agent.protocols.lenient_json import Object, count, money, name, obj
from otel_agent.protocols.types import Charge, Response, Usage

# The top-level fields that may hold counts
FIELDS = frozenset(
    {
        "usage",
        "svg_usage",
        "usage_info",
        "usageMetadata",
        "meta",
        "response",
        "duration",
        "predictions",
        "prompt_eval_count",
        "eval_count",
        "inputTextTokenCount",
        "prompt_token_count",
        "generation_token_count",
        "amazon-bedrock-invocationMetrics",
    }
)
# Where the counts of input and output are, if `usage` has neither OpenAI's nor Gemini's form
_TOKEN_PATHS = {
    # Cohere, and the last event of its stream
    "meta.billed_units.input_tokens": "meta.billed_units.output_tokens",
    "response.meta.billed_units.input_tokens": "response.meta.billed_units.output_tokens",
    # Embeddings at Vertex AI
    "predictions.embeddings.statistics.token_count": None,
    # Ollama
    "prompt_eval_count": "eval_count",
    # Bedrock: the last event of any stream, and then Nova, Llama and Titan's embeddings
    "amazon-bedrock-invocationMetrics.inputTokenCount": (
        "amazon-bedrock-invocationMetrics.outputTokenCount"
    ),
    "usage.inputTokens": "usage.outputTokens",
    "prompt_token_count": "generation_token_count",
    "inputTextTokenCount": None,
}
# What has a price and is no token, with its name in genai-prices
_UNIT_PATHS = {
    "usage.seconds": "input_audio_seconds",
    "usage.prompt_audio_seconds": "input_audio_seconds",
    "duration": "input_audio_seconds",
    "usage_info.pages_processed": "input_document_pages",
    "meta.billed_units.pages": "input_document_pages",
    "meta.billed_units.search_units": "rerank_searches",
}
# These write nothing, so a count of the input is all their usage.
WITHOUT_OUTPUT = ("embeddings", "rerank", "classify")
# Without counts, these could not even be estimated from the length of their texts.
_NOT_BILLED_BY_TEXT = frozenset(
    {
        "generate_image",
        "generate_video",
        "generate_speech",
        "transcribe",
        "ocr",
        "classify",
        "predict",
        "batch",
        "hosted_run",
    }
)


def values_at(document: Any, path: str) -> list[Any]:
    """Return the values at a dotted path. A list on the way stands for each of its items."""
    values = [document]
    for key in path.split("."):
        parents = []
        for value in values:
            parents += value if type(value) is list else [value]
        values = [obj(parent)[key] for parent in parents if obj(parent).get(key) is not None]
    return values


def read_usage(response: Response, document: Object, operation: str) -> None:
    """Set the usage and the charges of a response that has ended."""
    _read_tokens(response, document, operation)
    units = _read_units(document)
    if response.charges:
        response.charges[0].units |= units
    elif units or operation in _NOT_BILLED_BY_TEXT:
        response.charges = [Charge(Usage(0, 0), units=units, has_tokens=False)]
    if units and response.usage is None:
        response.usage = Usage(0, 0)  # it is billed for these units, and not for tokens

    svg_usage = obj(document.get("svg_usage"))  # another model has written the image as SVG
    if svg_usage:
        tokens = Usage(_total(svg_usage, "input_tokens") or 0, _total(svg_usage, "output_tokens"))
        response.charges.append(Charge(tokens, model=name(svg_usage.get("model"))))
    if values_at(document, "usage.connectors"):  # Mistral's own tools, whose fees are not listed
        response.charges = []


def _read_tokens(response: Response, document: Object, operation: str) -> None:
    usage = obj(document.get("usage"))
    if "total_input_tokens" in usage:
        gemini_usage.read_interaction_usage(response, usage, is_complete=True)
    elif "promptTokenCount" in obj(document.get("usageMetadata")):
        gemini_usage.read_usage(response, document["usageMetadata"], is_complete=True)
    else:
        openai_usage.read_usage(response, _in_openais_form(usage, operation))
    if response.usage is not None:
        return
    for input_path, output_path in _TOKEN_PATHS.items():
        input_tokens = _total(document, input_path)
        if input_tokens is None:
            continue
        output_tokens = _total(document, output_path) if output_path else None
        if operation in WITHOUT_OUTPUT:
            output_tokens = 0
        response.usage = Usage(input_tokens, output_tokens)
        response.charges = [Charge(response.usage)]
        return


def _in_openais_form(usage: Object, operation: str) -> Object:
    """Return `usage` with the fields that a chat completion's would have."""
    if operation in WITHOUT_OUTPUT:
        tokens = usage.get("prompt_tokens")
        if not tokens and usage.get("total_tokens"):  # some servers give only the total
            tokens = usage["total_tokens"]
        return usage | {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
    if "input_token_details" in usage:  # a transcription has this name in the singular
        return usage | {"input_tokens_details": usage["input_token_details"]}
    if operation == "generate_image" and not usage.get("output_tokens_details"):
        return usage | {"output_tokens_details": {"image_tokens": usage.get("output_tokens")}}
    return usage


def _read_units(document: Object) -> dict[str, int]:
    units: dict[str, int] = {}
    for path, unit in _UNIT_PATHS.items():
        for value in values_at(document, path):
            amount = money(value)
            if amount:
                units.setdefault(unit, math.ceil(amount))  # a second that has begun is billed
    if "input_audio_seconds" in units:  # genai-prices wants the whole beside its part
        units["audio_seconds"] = units["input_audio_seconds"]
    return units


def _total(document: Object, path: str) -> int | None:
    """Add up the counts at a path. Return None if there is none."""
    counts = [count(value) for value in values_at(document, path)]
    known = [number for number in counts if number is not None]
    if not known:
        return None
    return sum(known)
