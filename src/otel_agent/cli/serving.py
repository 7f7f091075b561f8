"""`serve`."""

import contextlib
import errno
import signal
import socket
from collections.abc import Callable
from typing import Any

import click

from otel_agent.cli.common import BadInput, db_option, explained, load_settings, shown_path
from otel_agent.cli.terminal import Page
from otel_agent.settings import Settings
from otel_agent.store.reading import snapshot_or_empty

_GRACE_SECONDS = 15


def address_options(command: Callable[..., Any]) -> Callable[..., Any]:
    host = click.option(
        "--host", default="127.0.0.1", show_default=True, help="Any but loopback needs OTEL_AGENT_TOKEN."
    )
    port = click.option(
        "--port",
        type=click.IntRange(0, 65535),
        default=3000,
        metavar="N",
        show_default=True,
        help="0 takes a free one.",
    )
    return host(port(command))


@click.command()
@db_option
@address_options
@click.option("--app-db", metavar="PATH", help="An application's database, whose change log to show too.")
@click.option("--jaeger-url", metavar="URL", help="Link each chat to its trace there.")
def serve(db: str | None, host: str, port: int, app_db: str | None, jaeger_url: str | None) -> None:
    """Serve the /evals pages, and receive OTLP at /v1/traces."""
    chosen = load_settings(db=db, app_db=app_db, jaeger_url=jaeger_url)
    with explained(db) as path, snapshot_or_empty(path):
        pass
    if chosen.app_db and not chosen.app_db.is_file():
        raise BadInput(f"There is no database at {shown_path(str(chosen.app_db))}, which --app-db names.")
    serve_until_stopped(chosen, host, port)


def serve_until_stopped(chosen: Settings, host: str, port: int) -> None:
    import uvicorn

    from otel_agent.server.app import PREFIX, build

    with _listen(host, port, has_token=bool(chosen.token)) as listener:
        name = "localhost" if host in ("127.0.0.1", "0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        address, page = f"http://{name}:{listener.getsockname()[1]}", Page()
        page.write(f"Serving {page.style(address + PREFIX, fg='cyan', bold=True)}")
        page.say(f"It shows {shown_path(chosen.db or '')}, and takes OTLP at {address}. Stop it with Ctrl-C.", dim=True)
        options: dict[str, Any] = {"lifespan": "off", "ws": "none", "timeout_graceful_shutdown": _GRACE_SECONDS}
        config = uvicorn.Config(build(chosen, standalone=True), log_level="warning", server_header=False, **options)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _listen(host: str, port: int, *, has_token: bool) -> socket.socket:
    from otel_agent.server.guard import is_loopback

    try:
        found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda one: one[0] != socket.AF_INET)
        if not has_token and not is_loopback(str(address[0])):
            raise BadInput(
                f"At {host}, anybody on the network could read your prompts. "
                "Set OTEL_AGENT_TOKEN to a long secret, or leave out --host."
            )
        listener = socket.create_server(address[:2], family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise BadInput(f"Port {port} is in use; stop what is using it, or choose another with --port.") from None
        raise BadInput(f"Cannot listen at {host}, port {port}: {getattr(error, 'strerror', None) or error}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
