"""`serve`."""

import click

from otel_agent.analysis import stores
from otel_agent.cli import listening
from otel_agent.cli.common import BadInput, db_option, explained, load_settings
from otel_agent.cli.terminal import Printer
from otel_agent.settings import Settings, shown_path

address_options = listening.address_options(3000, "To listen beyond loopback, set OTEL_AGENT_TOKEN.")


@click.command()
@db_option
@address_options
@click.option("--app-db", metavar="PATH", help="An application's database, whose change log to show too.")
@click.option("--jaeger-url", metavar="URL", help="Link each chat to its trace there.")
def serve(db: str | None, host: str, port: int, app_db: str | None, jaeger_url: str | None) -> None:
    """Serve the /evals pages, and receive OTLP at /v1/traces."""
    chosen = load_settings(db=db, app_db=app_db, jaeger_url=jaeger_url)
    with explained(db) as path, stores.snapshot_or_empty(path):
        pass
    if chosen.app_db and not chosen.app_db.is_file():
        raise BadInput(f"There is no database at {shown_path(str(chosen.app_db))}, which --app-db names.")
    serve_until_stopped(chosen, host, port)


def serve_until_stopped(chosen: Settings, host: str, port: int) -> None:
    from otel_agent.server.app import PREFIX, build

    danger = "anybody on the network could read your prompts. Set OTEL_AGENT_TOKEN to a long secret"
    with listening.listening(host, port, None if chosen.token else danger) as (listener, address):
        out = Printer()
        out.write(f"Serving {out.style(address + PREFIX, fg='cyan', bold=True)}")
        out.say(f"It shows {shown_path(chosen.db or '')}, and takes OTLP at {address}. Stop it with Ctrl-C.", dim=True)
        listening.serve_on(listener, build(chosen, standalone=True))
