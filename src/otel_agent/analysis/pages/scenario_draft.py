"""A chat as a scenario to paste into a file."""

import math
import re
from typing import Any

import yaml

from otel_agent.analysis.findings.about_loops import loops_in
from otel_agent.analysis.reports.offences import measure
from otel_agent.analysis.session.tree import ChatNode, Session

_ROOM = 1.5  # for a model's moods


def scenario(session: Session, chat: ChatNode) -> str:
    """Its bounds are what it used, with some room. For a chat with a loop those would be no use."""
    family, request = chat.family(), chat.record.user_message or ""
    expectations: dict[str, Any] = {}
    if tools := list(dict.fromkeys(tool.tool_name for member in family for tool in member.tools)):
        expectations["tools_called"] = tools
    if not any(loops_in(session, [member]) for member in family):
        measured = measure(session, family)
        expectations["max_tool_calls"] = math.ceil((measured["max_tool_calls"].value or 0) * _ROOM)
        if (cost := measured["max_cost_usd"]).value and not cost.gap:
            expectations["max_cost_usd"] = float(f"{cost.value * _ROOM:.2g}")
    name = "-".join(re.findall(r"\w+", request[:200].lower())[:6])[:60] or f"chat-{chat.record.id}"
    draft = {"id": name, "input": request, "expectations": expectations | {"no_findings": True}}
    return yaml.safe_dump([draft], allow_unicode=True, sort_keys=False, width=100)
