"""Hooks into other libraries, which turn their traffic into calls."""

from otel_agent.capture import aiohttp_client, frameworks, httpx_clients, other_tracers, stainless, urllib3_clients


def install() -> None:
    for hooks in (httpx_clients, aiohttp_client, urllib3_clients, frameworks, other_tracers, stainless):
        hooks.install()
