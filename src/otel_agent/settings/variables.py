"""The environment variables that are not simply a setting's name after the prefix."""

import os

PREFIX = "OTEL_AGENT_"

# `otel-agent run` sets these for the program that it starts.
# The run's id, by which the command finds the run's chats whatever their sessions are
RUN_VARIABLE = "_OTEL_AGENT_RUN"
# A folder in which the program's processes report what we refused or missed
NOTICES_VARIABLE = "_OTEL_AGENT_NOTICES"
# The run's settings file, for a process in a directory that has none
FILE_VARIABLE = "_OTEL_AGENT_FILE"
# Makes calls go to the live provider from where the replay ends
RESUME_VARIABLE = "_OTEL_AGENT_RESUME"
# The number of the first call that is not to be replayed
LIVE_FROM_VARIABLE = "_OTEL_AGENT_LIVE_FROM"

# RA-H's variable for `evals_url`, and the path that is added to its value if that has none
RA_H_URL_VARIABLE = "RAH_EVALS_BASE_URL"
RA_H_PATH = "/api/rah/chat"


def sdk_disabled() -> bool:
    """Return whether OpenTelemetry's own switch has turned all tracing off."""
    return os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def default_otlp_endpoint() -> str | None:
    """Return the official SDK's default endpoint, if OTEL_TRACES_EXPORTER asks for OTLP."""
    exporters = os.environ.get("OTEL_TRACES_EXPORTER", "").lower()
    if "otlp" not in exporters:
        return None
    for_traces = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "").strip()
    protocol = for_traces or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL", "")
    if "http" in protocol.lower() or "otlp_proto_http" in exporters:
        return "http://localhost:4318"
    return "http://localhost:4317"  # for gRPC


def allows_otlp_export() -> bool:
    """Return whether OTEL_TRACES_EXPORTER is unset, or names OTLP."""
    exporters = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower()
    return not exporters or "otlp" in exporters
