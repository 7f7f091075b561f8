"""Hooks into other libraries, which turn their traffic into calls."""

from otel_agent.capture import (
    aiohttp_client,
    connections,
    dspy_transport,
    frameworks,
    httpx_clients,
    other_tracers,
    stainless,
    urllib3_clients,
)

_CLIENTS = (httpx_clients, aiohttp_client, urllib3_clients, dspy_transport)


def install() -> None:
    for hooks in (*_CLIENTS, connections, frameworks, other_tracers, stainless):
        hooks.install()
