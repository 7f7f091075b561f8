"""Noticing model traffic that no hook records. A replay refuses it, and otherwise we say that it happened."""

import contextlib
import functools
import os
import re
import sys
import threading
import traceback
from fnmatch import fnmatch
from typing import Any
from urllib.parse import urlsplit

from otel_agent.base import attributes as attr
from otel_agent.base.guard import guard, warn_once
from otel_agent.base.patching import Arguments, Function, patch
from otel_agent.capture import exchange
from otel_agent.rules.replay import ReplayError
from otel_agent.tracing import blocks, notices, state

# Not the price table's, which takes too long to load, and has hosts that serve much more than models.
_MODEL_HOST = re.compile(
    r"(\w+\.)?api\.(openai\.com|anthropic\.com|cohere\.(ai|com)|deepseek\.com|groq\.com|together\.(ai|xyz)|voyageai\.com"
    r"|githubcopilot\.com|minimaxi?\.(com|io)|moonshot\.(ai|cn)"
    r"|(arcee|cerebras|fireworks|meta|mistral|novita|perplexity|sambanova|x|z)\.ai)"
    r"|(generativelanguage|claude|(.+[.-])?aiplatform(\..+)?)\.googleapis\.com"
    r"|bedrock-(runtime|mantle)[\w.-]*\.(amazonaws\.com(\.cn)?|api\.aws)"
    r"|.+\.(openai|services\.ai|models\.ai)\.azure\.com"
    r"|(api\.)?openrouter\.ai|router\.huggingface\.co|ollama\.com|open\.bigmodel\.cn|dashscope[\w-]*\.aliyuncs\.com"
)
_MODEL_PATH = re.compile(
    r"(/chat/completions|/v1/(messages|responses|completions|embeddings)|:(streamG|g)enerateContent|/converse(-stream)?)"
    r"(\?|$)"
)
_MODEL_URL_VARIABLES = (
    "OPENAI_BASE_URL",
    "OPENAI_API_BASE",
    "ANTHROPIC_BASE_URL",
    "AZURE_OPENAI_ENDPOINT",
)
_OLLAMA_PORT = 11434
_HOOKED = {"httpx", "httpx2", "aiohttp", "requests", "botocore"}
_PLUMBING = {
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

_seen: set[tuple[str, str]] = set()


def install() -> None:
    _seen.clear()
    watch = functools.partial(patch, optional=True)
    watch("socket", "getaddrinfo", _watching(lambda host, port=None, *_, **__: (host, port)))
    watch(
        "socket",
        "socket.connect",
        _watching(lambda _, address: address if type(address) is tuple else (None, None)),
    )
    # It looks a name up in a thread, where nothing tells who asked.
    watch(
        "asyncio.base_events",
        "BaseEventLoop.getaddrinfo",
        _watching(lambda _, host, port, **__: (host, port)),
    )
    watch("http.client", "HTTPConnection.putrequest", _watching_requests)


def _watching(address_in: Function) -> Function:
    def wrap(original: Function) -> Function:
        def connect(*args: Any, **kwargs: Any) -> Any:
            host = port = None
            with contextlib.suppress(TypeError, ValueError):  # the original will say what is wrong
                host, port, *_ = address_in(*args, **kwargs)
            with guard:
                name = host.decode(errors="replace") if isinstance(host, bytes) else host
                if (
                    isinstance(name, str)
                    and not exchange.is_sending()
                    and _is_model_host(name.lower(), port)
                ):
                    _notice(name, is_model_call=False)
            return original(*args, **kwargs)

        return connect

    return wrap


def _watching_requests(original: Function) -> Function:
    """urllib and urllib3 show their path, which tells a model call at any host."""

    def putrequest(*args: Any, **kwargs: Any) -> Any:
        with guard:
            given = Arguments(args, kwargs)
            is_call = given.get(1, "method") == "POST" and _MODEL_PATH.search(
                str(given.get(2, "url"))
            )
            if is_call and not exchange.is_sending():
                _notice(
                    getattr(given.self, "_tunnel_host", None) or given.self.host, is_model_call=True
                )
        return original(*args, **kwargs)

    return putrequest


def _is_model_host(host: str, port: object) -> bool:
    if (active := state.active) is None:
        return False
    if _MODEL_HOST.fullmatch(host.removesuffix(".")) or port == _OLLAMA_PORT:
        return True
    own = (
        name.lower().rpartition("://")[2].partition("/")[0] for name in active.settings.providers
    )
    if any(
        (port in (80, 443) and fnmatch(host, name)) or fnmatch(f"{host}:{port}", name)
        for name in own
    ):
        return True
    urls = (
        urlsplit(url)
        for name in _MODEL_URL_VARIABLES
        if host in (url := os.environ.get(name, "").lower())
    )
    return any(
        url.netloc in (f"{host}:{port}", host if port in (80, 443) else None) for url in urls
    )


def _libraries() -> list[str]:
    """Those that the running code came through, the innermost first."""
    modules = (
        str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe())
    )
    names = [
        name
        for name in dict.fromkeys(module.partition(".")[0] for module in modules)
        if name not in _PLUMBING
    ]
    before_main = names[: names.index("__main__")] if "__main__" in names else names
    lowest = ["http.client" if "http" in names else "socket"] if names else []
    return [name for name in before_main if name != "http"] or lowest


def _notice(host: str, *, is_model_call: bool) -> None:
    """Raises ReplayError."""
    if (active := state.active) is None or not (libraries := _libraries()):
        return
    hooked = [name for name in libraries if name in _HOOKED]
    library = ", under ".join(libraries[libraries.index(hooked[0]) if hooked else 0 :][:2])
    if state.replay and not state.replay.goes_live:
        message = f"{library} tried to reach {host} with a request that cannot be replayed, so nothing was sent"
        if not (
            hooked and threading.current_thread().daemon
        ):  # such as an SDK's upload of its own traces
            notices.refused(active, "replay", message)
            raise ReplayError(message)
        raise _Refused(message)
    if (host, library) in _seen:
        return
    _seen.add((host, library))
    # Through a client that we hook, it may only be a list of models, before calls that we do record.
    is_sure = is_model_call or not hooked
    blocks.event(attr.UNRECORDED_EVENT, host=host, library=library, sure=is_sure)
    message = f"the program talked to {host} through {library}, and that traffic was not recorded or limited"
    notices.tell("unrecorded" if is_sure else "connected", message)
    if is_sure and not notices.is_under_run():
        warn_once(message)


class _Refused(ReplayError, ConnectionRefusedError):
    """For background work, which expects the network to be down at times."""
