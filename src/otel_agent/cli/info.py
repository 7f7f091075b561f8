"""The `info` command, which shows what a session used."""

from datetime import tzinfo

import click

from otel_agent.analysis.reports import info as infos
from otel_agent.analysis.session.tree import load
from otel_agent.analysis.words import count, dollars, number, percent, times
from otel_agent.cli.common import (
    db_option,
    for_json,
    json_option,
    reading,
    session_argument,
    to_the_minute,
    tz_option,
    zone_for,
)
from otel_agent.cli.terminal import Printer

_LABEL_WIDTH = 14


@click.command()
@session_argument
@db_option
@tz_option
@json_option
def info(session: str | None, tz: tzinfo | None, db: str | None, as_json: bool) -> None:
    """Show a session's models, tokens, cache use and sub-agents."""
    with reading(db) as store:
        found = infos.info(load(store, session))
    out = Printer()
    if as_json:
        out.json(for_json(found, tz))
        return
    zone = zone_for(tz)
    requests = count(found.requests, "request")
    start = f"{to_the_minute(found.ts, zone)} {zone}"
    out.say(f"Session {found.session_id}: {requests}, from {start}", bold=True)
    _show_use(out, found)
    for agent in found.sub_agents:
        name = agent.helper or "(unnamed)"
        out.write()
        out.say(f"Sub-agent {name}: ran {times(agent.chats)}, and is included above", bold=True)
        _show_use(out, agent)
    if found.compression:
        out.write()
        _show_compressions(out, found.compression)


def _show_use(out: Printer, use: infos.Use) -> None:
    """Print the models, calls, cost and tokens of a session or of a sub-agent."""
    speed = "unknown"
    if use.tokens_per_second:
        speed = f"{use.tokens_per_second:,.1f} output tokens per second"
    facts = [
        *_model_facts(use.models),
        ("calls", number(use.llm_calls)),
        ("tool calls", number(use.tool_calls)),
        ("cost", _cost(use)),
        ("cache saved", _cache_savings(use)),
        ("speed", speed),
        ("tokens", _total_tokens(use)),
    ]
    out.facts(facts, indent="  ", least=_LABEL_WIDTH)
    _show_kinds_of_tokens(out, use)


def _model_facts(models: list[infos.ModelUse]) -> list[tuple[str, str]]:
    """Return a line for each model. If there are several, each has its tokens and cost."""
    if len(models) == 1:
        return [("model", models[0].model or "unknown")]
    facts = []
    label = "models"
    for use in models:
        figures = f"{number(use.total_tokens)} tokens, {dollars(use.cost_usd, use.unpriced_calls)}"
        facts.append((label, f"{use.model or 'unknown'} ({figures})"))
        label = ""
    return facts


def _cost(use: infos.Use) -> str:
    text = dollars(use.cost_usd, use.unpriced_calls)
    if use.unpriced_calls and use.cost_usd is not None:
        text += f" (the cost of {count(use.unpriced_calls, 'call')} is unknown or incomplete)"
    return text


def _cache_savings(use: infos.Use) -> str:
    text = dollars(use.cache_saved_usd)
    if use.cache_saved_usd is not None and use.cache_saved_usd < 0:
        text += " (writing it cost more than reading it saved)"
    return text


def _total_tokens(use: infos.Use) -> str:
    text = number(use.tokens.total)
    if use.calls_without_usage and use.tokens.total is not None:
        text += f"+ (usage is missing for {count(use.calls_without_usage, 'call')})"
    return text


def _show_kinds_of_tokens(out: Printer, use: infos.Use) -> None:
    """Print the count of each kind of token, and its share of the total."""
    tokens = use.tokens
    if not tokens.total:
        return
    kinds = {
        "input": tokens.input,
        "output": tokens.output,
        "cache read": tokens.cache_read,
        "cache write": tokens.cache_write,
        "reasoning": tokens.reasoning,
    }
    if tokens.unsplit:
        kinds["not split"] = tokens.unsplit
    width = max(len(number(value)) for value in kinds.values())
    for name, value in kinds.items():
        line = f"    {name:<{_LABEL_WIDTH}}{number(value):>{width}}"
        if value:
            line += f"  {percent(value / tokens.total):>5}"
        out.write(line)


def _show_compressions(out: Printer, compressions: infos.Compressions) -> None:
    def at_least(value: int | None) -> str:
        if compressions.incomplete and value is not None:
            return f"{number(value)}+"
        return number(value)

    ratio = "unknown"
    if compressions.mean_ratio:
        ratio = f"{compressions.mean_ratio:.1f} to 1"
    facts = [
        ("messages removed", at_least(compressions.messages_removed)),
        ("tokens saved", at_least(compressions.tokens_saved)),
        ("mean ratio", ratio),
    ]
    out.say(f"The context was compressed {times(compressions.count)}", bold=True)
    out.facts(facts, indent="  ")
