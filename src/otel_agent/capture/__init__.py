"""Hooks into other libraries, which turn their traffic into calls."""

from otel_agent.capture import httpx_clients, other_tracers


def install() -> None:
    httpx_clients.install()
    other_tracers.install()
