"""`serve`."""

import contextlib
from typing import Any

import click

from otel_agent.analysis import stores
from otel_agent.cli import listening
from otel_agent.cli.common import BadInput, db_option, explained, load_settings
from otel_agent.cli.terminal import Printer
from otel_agent.settings import Settings, shown_path

address_options = listening.address_options(
    3000, "To listen beyond loopback, set OTEL_AGENT_TOKEN."
)


@click.command()
@db_option
@address_options
@click.option(
    "--grpc-port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="Also take OTLP over gRPC, usually at 4317.",
)
@click.option(
    "--app-db", metavar="PATH", help="An application's database, whose change log to show too."
)
@click.option("--jaeger-url", metavar="URL", help="Link each chat to its trace there.")
def serve(
    db: str | None,
    host: str,
    port: int,
    grpc_port: int | None,
    app_db: str | None,
    jaeger_url: str | None,
) -> None:
    """Serve the /evals pages, and receive OTLP at /v1/traces and /v1/logs."""
    chosen = load_settings(db=db, app_db=app_db, jaeger_url=jaeger_url)
    with explained(db) as path, stores.snapshot_or_empty(path):
        pass
    if chosen.app_db and not chosen.app_db.is_file():
        raise BadInput(
            f"There is no database at {shown_path(str(chosen.app_db))}, which --app-db names."
        )
    serve_until_stopped(chosen, host, port, grpc_port)


def serve_until_stopped(
    chosen: Settings, host: str, port: int, grpc_port: int | None = None
) -> None:
    from otel_agent.receiver.otlp.endpoint import Receiver
    from otel_agent.server.app import PREFIX, build

    danger = "anybody on the network could read your prompts. Set OTEL_AGENT_TOKEN to a long secret"
    with (
        listening.listening(host, port, None if chosen.token else danger) as (listener, address),
        contextlib.ExitStack() as stack,
    ):
        out, receiver, places = Printer(), Receiver(chosen, chosen.db or ""), address
        if grpc_port is not None:
            grpc_port = stack.enter_context(_grpc(receiver, chosen.token, host, grpc_port))
            places += f", or over gRPC at port {grpc_port}"
        out.write(f"Serving {out.style(address + PREFIX, fg='cyan', bold=True)}")
        out.say(
            f"It shows {shown_path(chosen.db or '')}, and takes OTLP at {places}. Stop it with Ctrl-C.",
            dim=True,
        )
        listening.serve_on(listener, build(chosen, standalone=True, receiver=receiver))


def _grpc(
    receiver: Any, token: str | None, host: str, port: int
) -> contextlib.AbstractContextManager[int]:
    from otel_agent.receiver.otlp import grpc_server
    from otel_agent.web.access import is_bearer

    with listening.listening(host, port, None, "--grpc-port") as (free, _):  # for its clear errors
        ip, port = free.getsockname()[:2]
    address = f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"
    return grpc_server.serving(
        receiver, lambda given: not token or is_bearer(given, token), address
    )
