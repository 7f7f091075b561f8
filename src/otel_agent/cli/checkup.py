"""What `otel-agent doctor` finds, as plain data."""

import importlib
import importlib.metadata
import logging
import os
import sysconfig
from pathlib import Path

from otel_agent import capture, settings
from otel_agent.analysis.reports.health import DoctorLine, store_health
from otel_agent.base import patching
from otel_agent.base.redaction import Redactor
from otel_agent.outputs.otlp import sender, transports
from otel_agent.settings import Settings, values

_THROUGH_THEIR_CLIENT = (
    "openai",
    "google-genai",
    "groq",
    "mistralai",
    "ollama",
    "litellm",
    "llama-index-core",
)
_SCHEMES = (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user"))


def examine(chosen: Settings) -> dict[str, list[DoctorLine]]:
    parts = {"Settings": _settings(chosen), "Store": store_health(chosen)}
    return parts | {"Libraries": _libraries(), "OTLP": _export(chosen)}


def _settings(chosen: Settings) -> list[DoctorLine]:
    enabled = os.environ.get("OTEL_AGENT_ENABLED", "").strip().lower() in values.YES
    source = "OTEL_AGENT_ENABLED" if enabled else "default: init() must be called"
    lines = [DoctorLine("enabled", str(enabled).lower(), source)]
    if settings.sdk_disabled():
        lines = [
            DoctorLine(
                "enabled", "false", "OTEL_SDK_DISABLED is true, so nothing is recorded", ok=False
            )
        ]
    elif enabled and not any(
        Path(sysconfig.get_path("purelib", s), "otel_agent.pth").exists() for s in _SCHEMES
    ):
        lines.append(
            DoctorLine(
                "enabled",
                "no effect",
                "otel_agent.pth is not in site-packages; reinstall",
                ok=False,
            )
        )
    for name in settings.NAMES:
        value = getattr(chosen, name)
        if name.endswith("token"):
            value = value and "set"
        if name == "log" and value:
            value = [
                f"{module}={logging.getLevelName(level).lower()}" for module, level in value.items()
            ]
        text = ", ".join(map(str, value)) if isinstance(value, dict | list) else str(value)
        text = (
            text.lower() if isinstance(value, bool) else "-" if value is None or not text else text
        )
        shown = settings.without_password(text) if name == "db" else Redactor().text(text)
        lines.append(DoctorLine(name, shown, chosen.sources.get(name, "default")))
    return lines + [DoctorLine("mistake", "", problem, ok=False) for problem in chosen.problems]


def _libraries() -> list[DoctorLine]:
    lines, hooked = [], capture.libraries()
    capture.install()
    try:
        for name in (*hooked, *_THROUGH_THEIR_CLIENT):
            try:
                version = importlib.metadata.version(name)
            except importlib.metadata.PackageNotFoundError:
                continue
            unhooked = DoctorLine(name, version, "through its HTTP client")
            lines.append(_hooked(name, hooked[name], version) if name in hooked else unhooked)
    finally:
        patching.unpatch_all()
    return [
        *lines,
        DoctorLine("genai-prices", importlib.metadata.version("genai-prices"), "the price table"),
    ]


def _hooked(name: str, package: str, version: str) -> DoctorLine:
    missing = []
    for module, target, optional in patching.wanted(package):
        try:
            importlib.import_module(module)
        except Exception as error:  # importing runs the library's own code
            return DoctorLine(
                name, version, f"not hooked: importing {module} fails with {error!r}", ok=optional
            )
        if not patching.is_applied(module, target):
            missing.append((target, optional))
    if missing:
        lacks = ", ".join(target for target, _ in missing)
        is_harmless = all(optional for _, optional in missing)
        return DoctorLine(name, version, f"not fully hooked: it has no {lacks}", ok=is_harmless)
    return DoctorLine(name, version, "hooked")


def _export(chosen: Settings) -> list[DoctorLine]:
    if chosen.otlp_endpoint is None:
        return [DoctorLine("endpoint", "none", "set OTEL_EXPORTER_OTLP_ENDPOINT to export")]
    address = transports.address(chosen.otlp_endpoint)
    if not chosen.exports_otlp:
        return [
            DoctorLine("endpoint", address, "not used: OTEL_TRACES_EXPORTER does not name otlp")
        ]
    protocol, trouble = transports.protocol(chosen), sender.probe(chosen)
    return [
        DoctorLine("endpoint", address, f"{trouble or 'answers'} over {protocol}", ok=not trouble)
    ]
