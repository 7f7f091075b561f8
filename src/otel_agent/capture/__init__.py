"""Hooks into other libraries, which turn their traffic into calls."""

from otel_agent.capture import frameworks, other_tracers, thread_context, unrecorded
from otel_agent.capture.clients import (
    aiohttp_client,
    dspy_transport,
    httpx_clients,
    stainless,
    urllib3_clients,
)

_CLIENTS = (httpx_clients, aiohttp_client, urllib3_clients, dspy_transport)


def install() -> None:
    for hooks in (
        thread_context,
        *_CLIENTS,
        unrecorded,
        *frameworks.FRAMEWORKS,
        other_tracers,
        stainless,
    ):
        hooks.install()


def libraries() -> dict[str, str]:
    """For each distribution that we hook, its top-level module."""
    return {
        name: module
        for hooks in (*_CLIENTS, *frameworks.FRAMEWORKS)
        for name, module in hooks.LIBRARIES.items()
    }
