"""Keeping secrets out of what we store, export and log."""

from otel_agent.base.redaction.redactor import Redactor

__all__ = ["Redactor"]
