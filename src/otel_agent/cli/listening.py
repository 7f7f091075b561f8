"""Opens a socket and runs a server on it, for `serve` and `proxy`."""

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

Command = Callable[..., Any]

_BACKLOG = 1024
_GRACE_SECONDS = 15
# Longer than clients keep an idle connection, so that none is closed just as it is used.
_KEEP_ALIVE_SECONDS = 120
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_M_MMAP_THRESHOLD = -3  # as malloc.h numbers it
_LARGE_BLOCK_BYTES = 1 << 20


def address_options(default_port: int, about_hosts: str) -> Callable[[Command], Command]:
    """Return a decorator that adds --host, with `about_hosts` as its help, and --port."""
    host_option = click.option("--host", default="127.0.0.1", show_default=True, help=about_hosts)
    port_option = click.option(
        "--port",
        type=click.IntRange(0, 65535),
        default=default_port,
        metavar="N",
        show_default=True,
        help="With 0, a free port is chosen.",
    )

    def add_options(command: Command) -> Command:
        return host_option(port_option(command))

    return add_options


@contextlib.contextmanager
def listening(
    host: str, port: int, danger: str | None, option: str = "--port"
) -> Iterator[tuple[socket.socket, str]]:
    """Yield a listening socket and its URL.

    If `danger` is given, only a loopback address is allowed, and it is the reason that the error
    gives. `option` is the flag with which the user can choose another port.
    """
    try:
        listener = _listen(host, port, danger)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise BadInput(
                f"Port {port} is in use; stop what is using it, or choose another with {option}."
            ) from None
        reason = getattr(error, "strerror", None) or error
        raise BadInput(f"Cannot listen at {host}, port {port}: {reason}.") from None
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        chosen_port = listener.getsockname()[1]
        yield listener, f"http://{_host_in_url(host)}:{chosen_port}"


def _listen(host: str, port: int, danger: str | None) -> socket.socket:
    """Listen at the host's first IPv4 address, or else at its first address of any kind."""
    # Starlette is slow to import, and `--help` does not need it.
    from otel_agent.web.access import is_loopback

    candidates = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
    ipv4_candidates = [candidate for candidate in candidates if candidate[0] == socket.AF_INET]
    family, *_, address = (ipv4_candidates or candidates)[0]
    if danger and not is_loopback(str(address[0])):
        raise BadInput(f"At {host}, {danger}, or leave out --host.")
    return socket.create_server(address[:2], family=family, backlog=_BACKLOG)


def _host_in_url(host: str) -> str:
    if host in ("127.0.0.1", "0.0.0.0", "::"):
        return "localhost"
    if ":" in host:
        return f"[{host}]"
    return host


def serve_on(listener: socket.socket, app: Any, **options: Any) -> None:
    """Serve an ASGI application until Ctrl-C or SIGTERM. `options` are uvicorn's."""
    import uvicorn  # it is slow to import, and `--help` does not need it

    config = uvicorn.Config(
        app,
        log_level="warning",
        server_header=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=_GRACE_SECONDS,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        **options,
    )
    _tune_memory()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


def _tune_memory() -> None:
    """Set up the allocator and the garbage collector for a server's load."""
    # glibc would keep the memory of large bodies, which is a fifth of the peak.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
    # Pages and batches of spans make many objects at once, and few cycles. Frequent collections
    # would only walk them.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
