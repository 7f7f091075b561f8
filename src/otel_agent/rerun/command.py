"""The `rerun` command, which sends a recorded call again."""

import json
import tempfile
from typing import IO

import click

from otel_agent.analysis.session.tree import load
from otel_agent.cli.common import (
    BadInput,
    db_option,
    header_option,
    json_option,
    load_settings,
    need_recording,
    reading,
    session_argument,
)
from otel_agent.cli.terminal import Printer, progress
from otel_agent.protocols import lenient_json
from otel_agent.protocols.lenient_json import Object
from otel_agent.rerun import destinations, edits, recorded_call, report
from otel_agent.rerun.errors import CannotRerun
from otel_agent.rerun.recorded_call import RecordedCall

_MAX_SYSTEM_CHARACTERS = 10_000_000


@click.command()
@session_argument
@click.option(
    "--call", "call_name", required=True, metavar="N", help="Its number or id, as `calls` has them."
)
@click.option("--model", metavar="NAME", help="Ask this model.  [default: the recorded one]")
@click.option(
    "--system",
    "system_file",
    type=click.File(encoding="utf-8-sig"),
    metavar="FILE",
    help="Use the system prompt in this file, or with - in stdin.",
)
@click.option("--edit", is_flag=True, help="Edit the request in $EDITOR first.")
@click.option(
    "--repeat", type=click.IntRange(1, 1000), default=1, metavar="K", help="Send it K times."
)
@click.option(
    "--url", metavar="URL", help="The API's base URL.  [default: as the provider's SDK finds it]"
)
@click.option(
    "--key-env", metavar="NAME", help="The variable that holds the key.  [default: the provider's]"
)
@header_option
@db_option
@json_option
def rerun(
    session: str | None,
    call_name: str,
    model: str | None,
    system_file: IO[str] | None,
    edit: bool,
    repeat: int,
    url: str | None,
    key_env: str | None,
    headers: dict[str, str],
    db: str | None,
    as_json: bool,
) -> None:
    """Send a recorded call again, changed.

    It shows the old and the new reply side by side. It costs money, and runs no tool. Exits 1 if a
    call fails.
    """
    from otel_agent.rerun.sending import Sender  # its HTTP client is slow to import

    settings = load_settings(db=db)
    need_recording()
    if settings.replay:
        raise BadInput("A rerun goes to the model, so unset OTEL_AGENT_REPLAY.")
    try:
        with reading(db) as store:
            call = recorded_call.read(load(store, session), call_name)
        model = model or call.model
        destination = destinations.find(
            call.protocol, call.provider, model or "", url=url, key_env=key_env
        )
        body = _request_body(call, model, system_file, edit=edit)
    except CannotRerun as error:
        raise BadInput(f"Call {call_name} was not sent: {error}.") from None
    destination.headers.update({name.lower(): value for name, value in headers.items()})

    with progress("Calls:") as show_progress:
        replies = Sender(call, body, destination, settings).send(repeat, show_progress)
    found = report.sum_up(call, destination.host, replies)
    if as_json:
        Printer().json(found)
    else:
        report.show(Printer(), found)
    if found.failed or len(replies) < repeat:
        raise SystemExit(1)


def _request_body(
    call: RecordedCall, model: str | None, system_file: IO[str] | None, *, edit: bool
) -> bytes:
    """Return the recorded request with the changes that the flags ask for. Raises CannotRerun."""
    request = edits.for_one_reply(call.request, call.protocol, model)
    if system_file:
        parts = edits.count_system_parts(request)
        if parts > 1:
            Printer(err=True).say(
                f"The system prompt has {parts} parts, and --system replaces them all. "
                "To change only one, use --edit."
            )
        request = edits.with_system_prompt(request, call.protocol, _read_prompt(system_file))
    if edit:
        request = _edited(request, call.protocol)
    else:
        edits.check_safe_to_send(request, call.protocol)
    return lenient_json.encode(request).encode()


def _read_prompt(file: IO[str]) -> str:
    try:
        text = file.read(_MAX_SYSTEM_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise BadInput(f"--system: {file.name} is not UTF-8; save it so.") from None
    if len(text) > _MAX_SYSTEM_CHARACTERS:
        raise BadInput(f"--system: the limit is {_MAX_SYSTEM_CHARACTERS:,} characters.")
    if not text.strip():
        raise BadInput(f"--system: {file.name} is empty.")
    return text.rstrip("\n")


def _edited(request: Object, protocol: str) -> Object:
    """Let the user edit a request. If the result cannot be sent, their work is kept in a file."""
    original = json.dumps(request, indent=2, ensure_ascii=False) + "\n"
    try:
        text = click.edit(original, extension=".json", require_save=False) or ""
    except click.ClickException as error:
        raise CannotRerun(error.message) from None
    try:
        edited = _read_request(text)
        edits.check_safe_to_send(edited, protocol)
    except CannotRerun as error:
        if text == original:
            raise
        raise CannotRerun(f"{error}. Your text is in {_keep(text)}") from None
    return edited


def _read_request(text: str) -> Object:
    try:
        request = json.loads(text, strict=False)  # people type real line breaks into a prompt
    except (ValueError, RecursionError) as error:
        raise CannotRerun(f"the edited request is not JSON ({error})") from None
    if type(request) is not dict:
        raise CannotRerun("the edited request is not a JSON object")
    return request


def _keep(text: str) -> str:
    """Write a text to a new file that only its owner can read, and return the file's name."""
    with tempfile.NamedTemporaryFile(
        "w", encoding="utf-8", prefix="rerun-", suffix=".json", delete=False
    ) as file:
        file.write(text)
    return file.name
