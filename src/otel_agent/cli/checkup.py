"""What `otel-agent doctor` finds, as plain data."""

import importlib
import importlib.metadata
import logging
import os
import sysconfig
import time
from pathlib import Path
from typing import NamedTuple

from otel_agent import capture, settings
from otel_agent.base import attributes as attr
from otel_agent.base import patching
from otel_agent.base.errors import NoStore, StoreError
from otel_agent.base.redaction import Redactor
from otel_agent.outputs import otlp
from otel_agent.settings import Settings
from otel_agent.store.db.rows import timestamp
from otel_agent.store.db.snapshots import describe, snapshot
from otel_agent.store.read import sessions
from otel_agent.store.write import pending

# Distribution: the top-level module that we hook for it
_LIBRARIES = {
    "httpx2": "httpx2",
    "httpx": "httpx",
    "aiohttp": "aiohttp",
    "requests": "requests",
    "botocore": "botocore",
    "anthropic": "anthropic",
    "langchain-core": "langchain_core",
    "langgraph": "langgraph",
    "pydantic-ai-slim": "pydantic_ai",
    "openai-agents": "agents",
    "mcp": "mcp",
    "smolagents": "smolagents",
    "mini-swe-agent": "minisweagent",
    "dspy": "dspy",
}
_THROUGH_THEIR_CLIENT = ("openai", "google-genai", "groq", "mistralai", "ollama", "litellm", "llama-index-core")
_UNRECORDED_DAYS = 7
_SCHEMES = (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user"))


class DoctorLine(NamedTuple):
    name: str
    value: str
    note: str = ""
    ok: bool = True


def examine(chosen: Settings) -> dict[str, list[DoctorLine]]:
    return {"Settings": _settings(chosen), "Store": _store(chosen), "Libraries": _libraries(), "OTLP": _export(chosen)}


def _settings(chosen: Settings) -> list[DoctorLine]:
    enabled = os.environ.get("OTEL_AGENT_ENABLED", "").strip().lower() in settings.YES
    lines = [
        DoctorLine(
            "enabled", str(enabled).lower(), "OTEL_AGENT_ENABLED" if enabled else "default: init() must be called"
        )
    ]
    if settings.sdk_disabled():
        lines = [DoctorLine("enabled", "false", "OTEL_SDK_DISABLED is true, so nothing is recorded", ok=False)]
    elif enabled and not any(Path(sysconfig.get_path("purelib", s), "otel_agent.pth").exists() for s in _SCHEMES):
        lines.append(DoctorLine("enabled", "no effect", "otel_agent.pth is not in site-packages; reinstall", ok=False))
    for name in settings.NAMES:
        value = getattr(chosen, name)
        if name.endswith("token"):
            value = value and "set"
        if name == "log":
            value = [f"{module}={logging.getLevelName(level).lower()}" for module, level in value.items()]
        text = ", ".join(value) if isinstance(value, dict | list) else str(value)
        text = text.lower() if isinstance(value, bool) else "-" if value is None or not text else text
        shown = settings.without_password(text) if name == "db" else Redactor().text(text)
        lines.append(DoctorLine(name, shown, chosen.sources.get(name, "default")))
    return lines + [DoctorLine("mistake", "", problem, ok=False) for problem in chosen.problems]


def _store(chosen: Settings) -> list[DoctorLine]:
    if chosen.db is None:
        return [DoctorLine("state", "none", "db is none")]
    if not settings.is_url(chosen.db):
        path = Path(chosen.db)
        folder = next(parent for parent in path.parents if parent.exists())
        if not folder.is_dir() or not all(os.access(place, os.W_OK) for place in (folder, path) if place.exists()):
            return [DoctorLine("state", "unusable", f"cannot write to {path if path.exists() else folder}", ok=False)]
    try:
        version, chats = describe(chosen.db)
    except NoStore:
        return [DoctorLine("state", "not there yet", "it is created at the first span")]
    except StoreError as error:
        return [DoctorLine("state", "unusable", str(error), ok=False)]
    state = DoctorLine("state", "ready", f"format {version}" if version else "it is migrated when it is first opened")
    size = [] if settings.is_url(chosen.db) else [DoctorLine("size", f"{os.path.getsize(chosen.db) / 1e6:.1f} MB")]
    folder = pending.folder_of(chosen.db)
    files = pending.waiting(folder)
    late = [DoctorLine("pending", f"{len(files)} files", f"in {folder}")] if files else []
    return [state, DoctorLine("chats", f"{chats:,}"), *size, *late, *_unrecorded(chosen.db)]


def _unrecorded(db: str) -> list[DoctorLine]:
    since = timestamp(time.time_ns() - _UNRECORDED_DAYS * 86_400 * 10**9)
    with snapshot(db) as store:
        events = sessions.events_named(store, attr.UNRECORDED_EVENT, since)
        missed = [one for one in events if one.fields.get("sure") or not sessions.has_calls(store, one.session_id)]
    last = {(one.fields.get("host", "a model host"), one.fields.get("library", "a library")): one.ts for one in missed}
    return [
        DoctorLine("unrecorded", host, f"a program talked to it through {library}, last on {ts[:10]}", ok=False)
        for (host, library), ts in last.items()
    ]


def _libraries() -> list[DoctorLine]:
    lines = []
    capture.install()
    try:
        for name in (*_LIBRARIES, *_THROUGH_THEIR_CLIENT):
            try:
                version = importlib.metadata.version(name)
            except importlib.metadata.PackageNotFoundError:
                continue
            lines.append(
                _hooked(name, version) if name in _LIBRARIES else DoctorLine(name, version, "through its HTTP client")
            )
    finally:
        patching.unpatch_all()
    return [*lines, DoctorLine("genai-prices", importlib.metadata.version("genai-prices"), "the price table")]


def _hooked(name: str, version: str) -> DoctorLine:
    missing = []
    for module, target, optional in patching.wanted(_LIBRARIES[name]):
        try:
            importlib.import_module(module)
        except Exception as error:  # importing runs the library's own code
            return DoctorLine(name, version, f"not hooked: importing {module} fails with {error!r}", ok=optional)
        if not patching.is_applied(module, target):
            missing.append((target, optional))
    if missing:
        lacks = ", ".join(target for target, _ in missing)
        return DoctorLine(
            name, version, f"not fully hooked: it has no {lacks}", ok=all(optional for _, optional in missing)
        )
    return DoctorLine(name, version, "hooked")


def _export(chosen: Settings) -> list[DoctorLine]:
    if chosen.otlp_endpoint is None:
        return [DoctorLine("endpoint", "none", "set OTEL_EXPORTER_OTLP_ENDPOINT to export")]
    address = otlp.address(chosen.otlp_endpoint)
    if not chosen.exports_otlp:
        return [DoctorLine("endpoint", address, "not used: OTEL_TRACES_EXPORTER does not name otlp")]
    protocol, answers = otlp.probe(chosen)
    verdict = f"answers over {protocol}" if answers else f"does not answer over {protocol}, or refuses spans"
    return [DoctorLine("endpoint", address, verdict, ok=answers)]
