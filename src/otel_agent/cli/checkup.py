"""Run the checks of `otel-agent doctor`, and return what they find as plain data."""

import importlib
import importlib.metadata
import logging
import os
import sysconfig
from pathlib import Path
from typing import Any

from otel_agent import capture, settings
from otel_agent.analysis.reports.health import DoctorLine, store_health
from otel_agent.base import patching
from otel_agent.base.redaction import Redactor
from otel_agent.outputs.otlp import sender, transports
from otel_agent.settings import Settings, values

# These need no hook of their own.
_RECORDED_THROUGH_HTTP_CLIENT = (
    "openai",
    "google-genai",
    "groq",
    "mistralai",
    "ollama",
    "litellm",
    "llama-index-core",
)
_INSTALL_SCHEMES = (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user"))


def examine(chosen: Settings) -> dict[str, list[DoctorLine]]:
    """Return the lines of each part of the report, by the part's title."""
    return {
        "Settings": _settings_lines(chosen),
        "Store": store_health(chosen),
        "Libraries": _library_lines(),
        "OTLP": [_endpoint_line(chosen)],
    }


def _settings_lines(chosen: Settings) -> list[DoctorLine]:
    """List each setting with its value and its source, and then each mistake."""
    lines = _enabled_lines()
    for name in settings.NAMES:
        value = _shown_value(name, getattr(chosen, name))
        lines.append(DoctorLine(name, value, chosen.sources.get(name, "default")))
    for problem in chosen.problems:
        lines.append(DoctorLine("mistake", "", problem, ok=False))
    return lines


def _enabled_lines() -> list[DoctorLine]:
    """Say whether recording starts by itself."""
    if settings.sdk_disabled():
        note = "OTEL_SDK_DISABLED is true, so nothing is recorded"
        return [DoctorLine("enabled", "false", note, ok=False)]
    if os.environ.get("OTEL_AGENT_ENABLED", "").strip().lower() not in values.YES:
        return [DoctorLine("enabled", "false", "default: init() must be called")]
    lines = [DoctorLine("enabled", "true", "OTEL_AGENT_ENABLED")]
    if not _is_pth_file_installed():
        note = "otel_agent.pth is not in site-packages; reinstall"
        lines.append(DoctorLine("enabled", "no effect", note, ok=False))
    return lines


def _is_pth_file_installed() -> bool:
    folders = [sysconfig.get_path("purelib", scheme) for scheme in _INSTALL_SCHEMES]
    return any(Path(folder, "otel_agent.pth").exists() for folder in folders)


def _shown_value(name: str, value: Any) -> str:
    """Return a setting's value as text, without any secret."""
    if name.endswith("token") and value:
        value = "set"
    if name == "log" and value:
        value = [
            f"{module}={logging.getLevelName(level).lower()}" for module, level in value.items()
        ]
    text = _as_text(value) or "-"
    if name == "db":
        return settings.without_password(text)
    return Redactor().text(text)


def _as_text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, dict | list):
        return ", ".join(str(item) for item in value)
    return str(value)


def _library_lines() -> list[DoctorLine]:
    """List the installed libraries that we know, and try our hooks on each."""
    lines = []
    packages = capture.libraries()
    capture.install()
    try:
        for name in (*packages, *_RECORDED_THROUGH_HTTP_CLIENT):
            try:
                version = importlib.metadata.version(name)
            except importlib.metadata.PackageNotFoundError:
                continue
            if name in packages:
                lines.append(_hook_line(name, version, package=packages[name]))
            else:
                lines.append(DoctorLine(name, version, "through its HTTP client"))
    finally:
        patching.unpatch_all()
    prices_version = importlib.metadata.version("genai-prices")
    lines.append(DoctorLine("genai-prices", prices_version, "the price table"))
    return lines


def _hook_line(name: str, version: str, *, package: str) -> DoctorLine:
    """Import the modules of a library that we hook, and say whether every hook found its target."""
    missing_targets = []
    is_harmless = True
    for module, target, optional in patching.wanted(package):
        try:
            importlib.import_module(module)
        except Exception as error:  # importing runs the library's own code
            note = f"not hooked: importing {module} fails with {error!r}"
            return DoctorLine(name, version, note, ok=optional)
        if not patching.is_applied(module, target):
            missing_targets.append(target)
            if not optional:
                is_harmless = False
    if missing_targets:
        note = f"not fully hooked: it has no {', '.join(missing_targets)}"
        return DoctorLine(name, version, note, ok=is_harmless)
    return DoctorLine(name, version, "hooked")


def _endpoint_line(chosen: Settings) -> DoctorLine:
    """Say whether spans are exported, and whether the endpoint takes an empty batch."""
    if chosen.otlp_endpoint is None:
        return DoctorLine("endpoint", "none", "set OTEL_EXPORTER_OTLP_ENDPOINT to export")
    address = transports.address(chosen.otlp_endpoint)
    if not chosen.exports_otlp:
        return DoctorLine("endpoint", address, "not used: OTEL_TRACES_EXPORTER does not name otlp")
    protocol = transports.protocol(chosen)
    failure = sender.probe(chosen)
    if failure:
        return DoctorLine("endpoint", address, f"{failure} over {protocol}", ok=False)
    return DoctorLine("endpoint", address, f"answers over {protocol}")
