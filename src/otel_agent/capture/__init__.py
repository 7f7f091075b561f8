"""Hook into other libraries, and turn their traffic into calls.

A hook in `clients` hands each HTTP request to `intercept`. If it is a model call, the hook gets an
`Exchange`, and feeds the response to it. The hooks in `frameworks` add runs and tool calls.
"""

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
    """Install every hook. One for a library that is not imported yet waits for its import."""
    thread_context.install()
    for client in _CLIENTS:
        client.install()
    unrecorded.install()
    for framework in frameworks.FRAMEWORKS:
        framework.install()
    other_tracers.install()
    stainless.install()


def libraries() -> dict[str, str]:
    """Map the name of each distribution that we hook to its top-level module."""
    modules: dict[str, str] = {}
    for hooks in (*_CLIENTS, *frameworks.FRAMEWORKS):
        modules.update(hooks.LIBRARIES)
    return modules
