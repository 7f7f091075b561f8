"""`proxy`."""

import logging

import click

from otel_agent import settings
from otel_agent.analysis import stores
from otel_agent.cli.common import (
    BadInput,
    db_option,
    explained,
    load_settings,
    need_recording,
    need_store_for_budgets,
)
from otel_agent.cli.limit_options import limit_options, warn_only_option
from otel_agent.cli.listening import address_options, listening, serve_on
from otel_agent.cli.terminal import Printer
from otel_agent.settings import shown_path, values


@click.command()
@click.option(
    "--upstream",
    metavar="BASE_URL",
    help="The provider.  [default: [upstreams] in otel-agent.toml]",
)
@click.option(
    "--key-env",
    metavar="NAME",
    help="The variable with the provider's key. Clients then need their own.",
)
@click.option(
    "--alias",
    "aliases",
    metavar="NAME=MODEL",
    multiple=True,
    help="Ask for MODEL in place of NAME.",
)
@address_options(8080, "To listen beyond loopback, give --key-env.")
@limit_options()
@warn_only_option
@db_option
def proxy(
    upstream: str | None,
    key_env: str | None,
    aliases: tuple[str, ...],
    host: str,
    port: int,
    **flags: object,
) -> None:
    """Stand between any client and its provider, and record what passes."""
    from otel_agent import bootstrap
    from otel_agent.proxy.gateway import build
    from otel_agent.proxy.routing import Router
    from otel_agent.tracing import state

    chosen = load_settings(**flags)
    chosen.service_name = chosen.service_name or "otel-agent-proxy"
    try:
        router = Router(
            _upstreams(chosen, upstream, key_env), chosen.aliases | dict(map(_alias, aliases))
        )
    except ValueError as error:
        raise BadInput(str(error)) from None
    if router.holds_keys and not chosen.db:
        raise BadInput(
            "Issued keys are kept in the store, which is switched off; name one with --db."
        )
    need_store_for_budgets(chosen)
    need_recording()
    refusal = "anybody on the network could use it. Have it hold the provider's key, with --key-env"
    with listening(host, port, None if router.holds_keys else refusal) as (listener, address):
        if chosen.db:
            with explained(chosen.db):
                stores.prepare(chosen.db)
        with bootstrap.apart(chosen):
            state.ready()
            app, out = build(chosen, router), Printer()
            out.write(f"Proxying at {out.style(address, fg='cyan', bold=True)}")
            where = shown_path(chosen.db) if chosen.db else "no store"
            advice = f"Give OpenAI's SDK {address}/v1 as its base URL. Stop it with Ctrl-C."
            out.say(f"It records to {where}. {advice}", dim=True)
            if router.holds_keys and not chosen.admin_token:
                out.say(
                    "Clients need issued keys. To issue one, set OTEL_AGENT_ADMIN_TOKEN.",
                    fg="yellow",
                )
            # That is how we cut a client off, and the relay says so once.
            logging.getLogger("uvicorn.error").addFilter(
                lambda record: "without completing" not in str(record.msg)
            )
            serve_on(listener, app, date_header=False)


def _upstreams(
    chosen: settings.Settings, url: str | None, key_env: str | None
) -> dict[str, values.Upstream]:
    if key_env and not url:
        raise ValueError("--key-env goes with --upstream; in the file it is key_env.")
    try:
        return (
            {"upstream": values.Upstream(values.read_web_address(url), key_env)}
            if url
            else chosen.upstreams
        )
    except ValueError as error:
        raise ValueError(f"--upstream: {error}") from None


def _alias(given: str) -> tuple[str, values.Alias]:
    name, _, model = (part.strip() for part in given.partition("="))
    if not name or not model:
        raise ValueError(f"--alias: expected NAME=MODEL, such as my-model=gpt-5, not {given!r}")
    return name, values.Alias(model)
