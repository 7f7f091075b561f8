"""Reads the usage of Gemini's APIs."""

import re

from otel_agent.protocols.lenient_json import Object, count, name, objects, text
from otel_agent.protocols.types import Charge, Response, Usage

_MODALITIES = {
    "IMAGE": "image",
    "VIDEO": "video",
    "AUDIO": "audio",
    "DOCUMENT": "image",
    "2": "image",
    "3": "video",
    "4": "audio",
    "5": "image",
}
# The name of the priced unit for each list of token counts by modality
_UNIT_TEMPLATES = {
    "promptTokensDetails": "input_{}_tokens",
    "toolUsePromptTokensDetails": "input_{}_tokens",
    "cacheTokensDetails": "cache_{}_read_tokens",
    "candidatesTokensDetails": "output_{}_tokens",
}
_BEFORE_GEMINI_3 = re.compile(r"gemini-[12]\b")
# The Interactions API has the same counts under other names.
_INTERACTION_COUNTS = {
    "total_input_tokens": "promptTokenCount",
    "total_tool_use_tokens": "toolUsePromptTokenCount",
    "total_cached_tokens": "cachedContentTokenCount",
    "total_output_tokens": "candidatesTokenCount",
    "total_thought_tokens": "thoughtsTokenCount",
}
_INTERACTION_DETAILS = {
    "input_tokens_by_modality": "promptTokensDetails",
    "tool_use_tokens_by_modality": "toolUsePromptTokensDetails",
    "cached_tokens_by_modality": "cacheTokensDetails",
    "output_tokens_by_modality": "candidatesTokensDetails",
}


def read_usage(response: Response, usage: Object, *, is_complete: bool, searches: int = 0) -> None:
    """Set a response's usage, charges and service tier from `usageMetadata`.

    `searches` counts its queries to Google Search. The response's model must already be set.
    """
    response.usage = _read_tokens(usage, is_complete=is_complete)
    units = _modality_units(usage)
    if searches:
        # Gemini 3 and later bill each query, and earlier models one search for each call.
        is_billed_once = _BEFORE_GEMINI_3.search(response.model or "")
        units["web_searches"] = 1 if is_billed_once else searches
    response.charges = [Charge(response.usage, units=units)]
    vertex_tier = text(usage.get("trafficType")).removeprefix("ON_DEMAND_")
    tier = name(usage.get("serviceTier")) or vertex_tier
    response.set_service_tier(tier.lower())


def read_interaction_usage(response: Response, usage: Object, *, is_complete: bool) -> None:
    """Do as `read_usage` does, for the `usage` of the Interactions and Decisions APIs."""
    if count(usage.get("total_input_tokens")) is None:
        return
    metadata = {new_key: usage.get(key) for key, new_key in _INTERACTION_COUNTS.items()}
    for key, new_key in _INTERACTION_DETAILS.items():
        metadata[new_key] = [
            {"modality": text(detail.get("modality")).upper(), "tokenCount": detail.get("tokens")}
            for detail in objects(usage.get(key))
        ]
    searches = 0
    for tool in objects(usage.get("grounding_tool_count")):
        if tool.get("type") == "google_search":
            searches += count(tool.get("count")) or 0
    read_usage(response, metadata, is_complete=is_complete, searches=searches)


def _read_tokens(usage: Object, *, is_complete: bool) -> Usage:
    """Read the token counts. Chunks carry running counts, so a cut stream's output is unknown."""
    prompt = count(usage.get("promptTokenCount")) or 0
    tool_use_prompt = count(usage.get("toolUsePromptTokenCount")) or 0
    reasoning = count(usage.get("thoughtsTokenCount")) or 0
    output = None
    if is_complete:
        output = (count(usage.get("candidatesTokenCount")) or 0) + reasoning
    return Usage(
        input=prompt + tool_use_prompt,
        output=output,
        cache_read=count(usage.get("cachedContentTokenCount")) or 0,
        reasoning=reasoning,
    )


def _modality_units(usage: Object) -> dict[str, int]:
    """Return the audio, image and video tokens, under names such as `input_audio_tokens`."""
    units: dict[str, int] = {}
    for field, template in _UNIT_TEMPLATES.items():
        for detail in objects(usage.get(field)):
            modality = _MODALITIES.get(str(detail.get("modality")))
            if modality:
                unit = template.format(modality)
                units[unit] = units.get(unit, 0) + (count(detail.get("tokenCount")) or 0)
    return units
