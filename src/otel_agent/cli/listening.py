"""A socket and a server on it, for `serve` and `proxy`."""

import contextlib
import ctypes
import errno
import gc
import platform
import signal
import socket
from collections.abc import Callable, Iterator
from typing import Any

import click

from otel_agent.cli.common import BadInput

_GRACE_SECONDS = 15
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
# Longer than clients keep an idle connection, so that none is closed just as it is used
_KEEP_ALIVE_SECONDS = 120

Command = Callable[..., Any]

_MMAP_THRESHOLD = -3  # as malloc.h numbers it


def address_options(default_port: int, about_hosts: str) -> Callable[[Command], Command]:
    host = click.option("--host", default="127.0.0.1", show_default=True, help=about_hosts)
    ports, about = click.IntRange(0, 65535), "With 0, a free port is chosen."
    port = click.option(
        "--port", type=ports, default=default_port, metavar="N", show_default=True, help=about
    )
    return lambda command: host(port(command))


@contextlib.contextmanager
def listening(
    host: str, port: int, danger: str | None, option: str = "--port"
) -> Iterator[tuple[socket.socket, str]]:
    """Gives the socket and its URL. `danger` is why it must stay on loopback."""
    from otel_agent.web.access import is_loopback

    try:
        found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda one: one[0] != socket.AF_INET)
        if danger and not is_loopback(str(address[0])):
            raise BadInput(f"At {host}, {danger}, or leave out --host.")
        listener = socket.create_server(address[:2], family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise BadInput(
                f"Port {port} is in use; stop what is using it, or choose another with {option}."
            ) from None
        raise BadInput(
            f"Cannot listen at {host}, port {port}: {getattr(error, 'strerror', None) or error}."
        ) from None
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        name = (
            "localhost"
            if host in ("127.0.0.1", "0.0.0.0", "::")
            else f"[{host}]"
            if ":" in host
            else host
        )
        yield listener, f"http://{name}:{listener.getsockname()[1]}"


def serve_on(listener: socket.socket, app: Any, **options: Any) -> None:
    """Until Ctrl-C or SIGTERM."""
    import uvicorn

    if (
        platform.libc_ver()[0] == "glibc"
    ):  # which would keep the memory of large bodies, a fifth of the peak
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 20)
    options |= {
        "timeout_graceful_shutdown": _GRACE_SECONDS,
        "timeout_keep_alive": _KEEP_ALIVE_SECONDS,
    }
    config = uvicorn.Config(
        app, log_level="warning", server_header=False, lifespan="off", ws="none", **options
    )
    # Pages and batches of spans make many objects at once, and few cycles. Frequent collections would only walk them.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
