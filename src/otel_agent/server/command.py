"""The `serve` command, which serves the pages and receives OTLP."""

import contextlib
from typing import TYPE_CHECKING

import click

from otel_agent.analysis import stores
from otel_agent.cli import listening
from otel_agent.cli.common import BadInput, db_option, explaining_store_errors, load_settings
from otel_agent.cli.terminal import Printer
from otel_agent.settings import Settings, shown_path

if TYPE_CHECKING:
    from otel_agent.receiver.otlp.endpoint import Receiver

_DANGER_WITHOUT_TOKEN = (
    "anybody on the network could read your prompts. Set OTEL_AGENT_TOKEN to a long secret"
)

address_options = listening.address_options(
    default_port=3000, about_hosts="To listen beyond loopback, set OTEL_AGENT_TOKEN."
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
    with explaining_store_errors(db) as path, stores.snapshot_or_empty(path):
        pass  # a store that cannot be read stops the command now, and not at the first page
    if chosen.app_db and not chosen.app_db.is_file():
        raise BadInput(
            f"There is no database at {shown_path(str(chosen.app_db))}, which --app-db names."
        )
    serve_until_stopped(chosen, host, port, grpc_port)


def serve_until_stopped(
    chosen: Settings, host: str, port: int, grpc_port: int | None = None
) -> None:
    """Serve until Ctrl-C or SIGTERM. Without a token, only a loopback address is allowed."""
    # These are slow to import, and `--help` and `demo --no-serve` do not need them.
    from otel_agent.receiver.otlp.endpoint import Receiver
    from otel_agent.server.app import PREFIX, build

    path = chosen.db or ""
    danger = None if chosen.token else _DANGER_WITHOUT_TOKEN
    with contextlib.ExitStack() as stack:
        listener, url = stack.enter_context(listening.listening(host, port, danger))
        receiver = Receiver(chosen, path)
        otlp_places = url
        if grpc_port is not None:
            grpc_port = stack.enter_context(_serving_grpc(receiver, chosen.token, host, grpc_port))
            otlp_places += f", or over gRPC at port {grpc_port}"
        out = Printer()
        out.write(f"Serving {out.style(url + PREFIX, fg='cyan', bold=True)}")
        out.say(
            f"It shows {shown_path(path)}, and takes OTLP at {otlp_places}. Stop it with Ctrl-C.",
            dim=True,
        )
        listening.serve_on(listener, build(chosen, standalone=True, receiver=receiver))


def _serving_grpc(
    receiver: "Receiver", token: str | None, host: str, port: int
) -> contextlib.AbstractContextManager[int]:
    """Return a context that receives OTLP over gRPC, and that gives the port in use."""
    # gRPC and Starlette are slow to import, and only --grpc-port needs the former.
    from otel_agent.receiver.otlp import grpc_server
    from otel_agent.web.access import is_bearer

    def is_authorized(authorization: str) -> bool:
        return not token or is_bearer(authorization, token)

    # Listening there briefly ourselves gives clearer errors than gRPC's.
    with listening.listening(host, port, danger=None, option="--grpc-port") as (probe, _):
        ip, port = probe.getsockname()[:2]
    if ":" in ip:
        ip = f"[{ip}]"
    return grpc_server.serving(receiver, is_authorized, f"{ip}:{port}")
