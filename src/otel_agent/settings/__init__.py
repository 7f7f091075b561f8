"""The user's settings: which there are, and how they are read."""

from otel_agent.settings.addresses import is_url, shown_path, without_password
from otel_agent.settings.loading import FILE, file_path, load
from otel_agent.settings.schema import NAMES, VARIABLES, Settings
from otel_agent.settings.session_ids import is_generated_session_id, new_session_id
from otel_agent.settings.variables import (
    FILE_VARIABLE,
    LIVE_FROM_VARIABLE,
    NOTICES_VARIABLE,
    RA_H_PATH,
    RA_H_URL_VARIABLE,
    RESUME_VARIABLE,
    RUN_VARIABLE,
    sdk_disabled,
)

__all__ = [
    "FILE",
    "FILE_VARIABLE",
    "LIVE_FROM_VARIABLE",
    "NAMES",
    "NOTICES_VARIABLE",
    "RA_H_PATH",
    "RA_H_URL_VARIABLE",
    "RESUME_VARIABLE",
    "RUN_VARIABLE",
    "VARIABLES",
    "Settings",
    "file_path",
    "is_generated_session_id",
    "is_url",
    "load",
    "new_session_id",
    "sdk_disabled",
    "shown_path",
    "without_password",
]
