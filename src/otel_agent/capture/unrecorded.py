"""Notice model traffic that no hook records. A replay refuses it, and otherwise we report it."""

import contextlib
import functools
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable
from fnmatch import fnmatch
from typing import Any
from urllib.parse import urlsplit

from otel_agent.base import attributes as attr
from otel_agent.base.guard import guard, warn_once
from otel_agent.base.patching import Arguments, Function, patch
from otel_agent.capture import exchange
from otel_agent.rules.replay import ReplayError
from otel_agent.tracing import blocks, notices, state
from otel_agent.tracing.state import Recorder

# The hosts of model providers, such as api.openai.com or bedrock-runtime.us-east-1.amazonaws.com.
# The price table has such a list, but it is slow to load, and has hosts that serve other things.
_MODEL_HOST = re.compile(
    r"""
    (\w+\.)?api\.(
        openai\.com | anthropic\.com | cohere\.(ai|com) | deepseek\.com | groq\.com
        | together\.(ai|xyz) | voyageai\.com | githubcopilot\.com | minimaxi?\.(com|io)
        | moonshot\.(ai|cn)
        | (arcee|cerebras|fireworks|meta|mistral|novita|perplexity|sambanova|x|z)\.ai
    )
    | (generativelanguage|claude|(.+[.-])?aiplatform(\..+)?)\.googleapis\.com
    | bedrock-(runtime|mantle)[\w.-]*\.(amazonaws\.com(\.cn)?|api\.aws)
    | .+\.(openai|services\.ai|models\.ai)\.azure\.com
    | (api\.)?openrouter\.ai
    | router\.huggingface\.co
    | ollama\.com
    | open\.bigmodel\.cn
    | dashscope[\w-]*\.aliyuncs\.com
    """,
    re.VERBOSE,
)
# The end of a model call's path, such as /v1/messages or /models/gemini:generateContent?alt=sse
_MODEL_PATH = re.compile(
    r"""
    (
        /chat/completions
        | /v1/(messages|responses|completions|embeddings)
        | /v1/(images|audio)/(generations|edits|speech|transcriptions|translations)
        | :(streamG|g)enerateContent
        | :(batchE|e)mbedContents?
        | /converse(-stream)?
    )
    (\?|$)
    """,
    re.VERBOSE,
)
_MODEL_URL_VARIABLES = (
    "OPENAI_BASE_URL",
    "OPENAI_API_BASE",
    "ANTHROPIC_BASE_URL",
    "AZURE_OPENAI_ENDPOINT",
)
_OLLAMA_PORT = 11434
_DEFAULT_PORTS = (80, 443)
_HOOKED_CLIENTS = {"httpx", "httpx2", "aiohttp", "requests", "botocore"}
# These are on the stack of any connection, so they do not tell who made it.
_IGNORED_PACKAGES = {
    "otel_agent",
    "socket",
    "ssl",
    "asyncio",
    "anyio",
    "threading",
    "concurrent",
    "contextlib",
    "runpy",
}

_reported: set[tuple[str, str]] = set()  # each is a host and a library


class _RefusedConnection(ReplayError, ConnectionRefusedError):
    """A replay's refusal of background work, which expects the network to be down at times."""


def install() -> None:
    _reported.clear()
    _watch_addresses("socket", "getaddrinfo", _address_in_getaddrinfo)
    _watch_addresses("socket", "socket.connect", _address_in_connect)
    # The event loop looks a name up in another thread, where nothing tells who asked.
    _watch_addresses("asyncio.base_events", "BaseEventLoop.getaddrinfo", _address_in_loop_lookup)
    patch("http.client", "HTTPConnection.putrequest", _wrap_putrequest, optional=True)


def _address_in_getaddrinfo(host: Any, port: Any = None, *_: Any, **__: Any) -> tuple[Any, ...]:
    return host, port


def _address_in_connect(_socket: object, address: Any) -> tuple[Any, ...]:
    if type(address) is tuple:
        return address
    return None, None  # a Unix socket


def _address_in_loop_lookup(_loop: object, host: Any, port: Any, **_: Any) -> tuple[Any, ...]:
    return host, port


def _watch_addresses(module: str, target: str, address_in: Callable[..., tuple[Any, ...]]) -> None:
    """Hook a function that reaches a host. `address_in` finds the address among its arguments."""
    patch(module, target, functools.partial(_wrap_connect, address_in=address_in), optional=True)


def _wrap_connect(original: Function, address_in: Callable[..., tuple[Any, ...]]) -> Function:
    def connect(*args: Any, **kwargs: Any) -> Any:
        host = port = None
        with contextlib.suppress(TypeError, ValueError):  # the original will say what is wrong
            host, port, *_ = address_in(*args, **kwargs)
        with guard:
            _check_address(host, port)
        return original(*args, **kwargs)

    return connect


def _check_address(host: object, port: object) -> None:
    if isinstance(host, bytes):
        host = host.decode(errors="replace")
    if not isinstance(host, str) or exchange.is_sending():
        return
    if _is_model_host(host.lower(), port):
        _report_or_refuse(host, is_model_call=False)


def _wrap_putrequest(original: Function) -> Function:
    """Watch the paths that urllib and urllib3 ask for, which show a model call at any host."""

    def putrequest(*args: Any, **kwargs: Any) -> Any:
        with guard:
            arguments = Arguments(args, kwargs)
            if _is_model_call(arguments) and not exchange.is_sending():
                connection = arguments.self
                host = getattr(connection, "_tunnel_host", None) or connection.host
                _report_or_refuse(host, is_model_call=True)
        return original(*args, **kwargs)

    return putrequest


def _is_model_call(putrequest_arguments: Arguments) -> bool:
    if putrequest_arguments.get(1, "method") != "POST":
        return False
    return _MODEL_PATH.search(str(putrequest_arguments.get(2, "url"))) is not None


def _is_model_host(host: str, port: object) -> bool:
    recorder = state.active
    if recorder is None:
        return False
    if _MODEL_HOST.fullmatch(host.removesuffix(".")) or port == _OLLAMA_PORT:
        return True
    return _is_in_providers_setting(recorder, host, port) or _is_in_url_variable(host, port)


def _is_in_providers_setting(recorder: Recorder, host: str, port: object) -> bool:
    for url_pattern in recorder.settings.providers:
        without_scheme = url_pattern.lower().rpartition("://")[2]
        host_pattern = without_scheme.partition("/")[0]
        if fnmatch(f"{host}:{port}", host_pattern):
            return True
        if port in _DEFAULT_PORTS and fnmatch(host, host_pattern):
            return True
    return False


def _is_in_url_variable(host: str, port: object) -> bool:
    """Whether a variable such as OPENAI_BASE_URL points a provider's SDK at this address."""
    for variable in _MODEL_URL_VARIABLES:
        url = os.environ.get(variable, "").lower()
        if host not in url:
            continue
        address = urlsplit(url).netloc
        if address == f"{host}:{port}":
            return True
        if address == host and port in _DEFAULT_PORTS:
            return True
    return False


def _libraries_on_stack() -> list[str]:
    """Return the libraries that the running code came through, the innermost first.

    If the program's script uses the network itself, that is `http.client` or `socket`.
    """
    packages = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _IGNORED_PACKAGES and package not in packages:
            packages.append(package)
    if not packages:
        return []
    libraries = []
    for package in packages:
        if package == "__main__":
            break
        if package != "http":
            libraries.append(package)
    if libraries:
        return libraries
    if "http" in packages:
        return ["http.client"]
    return ["socket"]


def _describe(libraries: list[str]) -> str:
    """Name the HTTP client and the library that called it, as in "httpx, under openai"."""
    start = 0
    for index, library in enumerate(libraries):
        if library in _HOOKED_CLIENTS:
            start = index
            break
    return ", under ".join(libraries[start : start + 2])


def _report_or_refuse(host: str, *, is_model_call: bool) -> None:
    """Report traffic to this host once, or under a replay refuse it.

    The ReplayError is a `Refusal`, so the guard lets it reach the program.
    """
    recorder = state.active
    if recorder is None:
        return
    libraries = _libraries_on_stack()
    if not libraries:  # a thread that looks a name up for an event loop, which we have checked
        return
    library = _describe(libraries)
    is_hooked_client = not _HOOKED_CLIENTS.isdisjoint(libraries)
    if state.replay and not state.replay.mode.goes_live:  # a resumed run may use the network
        raise _refusal(recorder, host, library, is_hooked_client=is_hooked_client)
    # A client that we hook may have connected for something harmless, such as a list of models.
    _report(host, library, is_sure=is_model_call or not is_hooked_client)


def _refusal(recorder: Recorder, host: str, library: str, *, is_hooked_client: bool) -> ReplayError:
    """Return the error with which a replay refuses this traffic, and note it if it matters."""
    message = (
        f"{library} tried to reach {host} with an HTTP request that cannot be replayed, "
        "so nothing was sent"
    )
    # An SDK that uploads its own traces is an example of such background work.
    if is_hooked_client and threading.current_thread().daemon:
        return _RefusedConnection(message)
    notices.note_call_refused(recorder, "replay", message)
    return ReplayError(message)


def _report(host: str, library: str, *, is_sure: bool) -> None:
    if (host, library) in _reported:
        return
    _reported.add((host, library))
    blocks.event(attr.UNRECORDED_EVENT, host=host, library=library, sure=is_sure)
    message = (
        f"the program talked to {host} through {library}, "
        "and that traffic was not recorded or limited"
    )
    if not is_sure:
        notices.leave_notice("connected", message)
        return
    notices.leave_notice("unrecorded", message)
    if not notices.is_under_run():  # `otel-agent run` prints the notice itself
        warn_once(message)
