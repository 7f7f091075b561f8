"""The `proxy` command."""

import logging

import click

from otel_agent import settings
from otel_agent.analysis import stores
from otel_agent.cli.common import (
    BadInput,
    db_option,
    explaining_store_errors,
    load_settings,
    need_recording,
    need_store_for_budgets,
)
from otel_agent.cli.limit_options import limit_options, warn_only_option
from otel_agent.cli.listening import address_options, listening, serve_on
from otel_agent.cli.terminal import Printer
from otel_agent.settings import shown_path, values

_OPEN_PROXY_DANGER = (
    "anybody on the network could use it. Have it hold the provider's key, with --key-env"
)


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
        upstreams = _upstreams(chosen, upstream, key_env)
        router = Router(upstreams, chosen.aliases | _read_aliases(aliases))
    except ValueError as error:
        raise BadInput(str(error)) from None
    if router.holds_keys and not chosen.db:
        raise BadInput(
            "Issued keys are kept in the store, which is switched off; name one with --db."
        )
    need_store_for_budgets(chosen)
    need_recording()

    danger_beyond_loopback = None
    if not router.holds_keys:
        danger_beyond_loopback = _OPEN_PROXY_DANGER
    with listening(host, port, danger_beyond_loopback) as (listener, address):
        if chosen.db:
            with explaining_store_errors(chosen.db):
                stores.prepare(chosen.db)
        with bootstrap.separate_recording(chosen):
            state.ready()
            app = build(chosen, router)
            _print_greeting(chosen, address, holds_keys=router.holds_keys)
            logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)
            serve_on(listener, app, date_header=False)


def _print_greeting(chosen: settings.Settings, address: str, *, holds_keys: bool) -> None:
    out = Printer()
    out.write(f"Proxying at {out.style(address, fg='cyan', bold=True)}")
    store = "no store"
    if chosen.db:
        store = shown_path(chosen.db)
    advice = f"Give OpenAI's SDK {address}/v1 as its base URL. Stop it with Ctrl-C."
    out.say(f"It records to {store}. {advice}", dim=True)
    if holds_keys and not chosen.admin_token:
        out.say("Clients need issued keys. To issue one, set OTEL_AGENT_ADMIN_TOKEN.", fg="yellow")


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drop uvicorn's error about an unfinished response.

    That is how the relay cuts a client off, and the relay says so once.
    """
    return "without completing" not in str(record.msg)


def _upstreams(
    chosen: settings.Settings, url: str | None, key_env: str | None
) -> dict[str, values.Upstream]:
    """Return the upstream that the flags name, or else those of the settings."""
    if not url:
        if key_env:
            raise ValueError("--key-env goes with --upstream; in the file it is key_env.")
        return chosen.upstreams
    try:
        return {"upstream": values.Upstream(values.read_web_address(url), key_env)}
    except ValueError as error:
        raise ValueError(f"--upstream: {error}") from None


def _read_aliases(flags: tuple[str, ...]) -> dict[str, values.Alias]:
    """Read each `--alias NAME=MODEL`. Raise ValueError if one is malformed."""
    aliases = {}
    for flag in flags:
        name, _, model = flag.partition("=")
        if not name.strip() or not model.strip():
            raise ValueError(f"--alias: expected NAME=MODEL, such as my-model=gpt-5, not {flag!r}")
        aliases[name.strip()] = values.Alias(model.strip())
    return aliases
