"""A scripted provider for the real SDKs, over a mock transport or a loopback socket."""

import asyncio
import contextlib
import json
import ssl
import threading
from collections import deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import anthropic
import httpx2
import openai

from support import replies
from support.replies import Reply

HELLO = {"role": "user", "content": "hello"}
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


@dataclass
class Raw:
    """An exact response. A chunk can also be an exception to raise, or a function to call."""

    chunks: list
    status: int = 200
    headers: dict = field(default_factory=lambda: {"content-type": "application/json"})


class Provider:
    """Answers each call with the next step of its script, and keeps what it was sent."""

    def __init__(self):
        self.script = deque()
        self.model = lambda body: Reply()  # answers when the script is empty
        self.requests = []
        self.bodies = []  # of the responses
        self.pause = None  # a coroutine function, awaited before each chunk to an async client
        self._servers = contextlib.ExitStack()

    def reply(self, text="ok", **fields):
        self.script.append(Reply(text, **fields))

    def call_tool(self, name, arguments, id="call_1", **fields):
        self.reply("", tools=[(id, name, arguments)], **fields)

    def fail(self, status, message="it failed"):
        """Answer the next call with an error, which an SDK may retry at once."""
        error = {"type": "error", "error": {"type": "api_error", "message": message}}
        headers = {"content-type": "application/json", "retry-after-ms": "1"}
        self.script.append(Raw([json.dumps(error).encode()], status, headers))

    def stream(self, chunks):
        self.script.append(Raw(chunks, headers={"content-type": "text/event-stream"}))

    def answer(self, url, headers, body):
        """Keep an HTTP request, and return the next step of the script as a `Raw`."""
        self.requests.append(SimpleNamespace(url=url, headers=dict(headers), body=body))
        step = self.script.popleft() if self.script else self.model(json.loads(body))
        if isinstance(step, BaseException):
            raise step
        if isinstance(step, Reply):
            content_type, chunks = replies.write(step, urlsplit(url).path, json.loads(body))
            step = Raw(chunks, headers={"content-type": content_type})
        self.bodies.append(b"".join(chunk for chunk in step.chunks if isinstance(chunk, bytes)))
        return step

    def http(self, library=httpx2, **options):
        """Return an HTTP client whose requests this provider answers, without a socket."""

        def handle(request):
            raw = self.answer(str(request.url), request.headers, request.read())
            return library.Response(raw.status, headers=raw.headers, content=_play(raw.chunks))

        return library.Client(transport=library.MockTransport(handle), **options)

    def async_http(self, library=httpx2, **options):
        async def play(chunks):
            for chunk in _play(chunks):
                if self.pause:
                    await self.pause()
                else:
                    await asyncio.sleep(0)
                yield chunk

        def handle(request):
            raw = self.answer(str(request.url), request.headers, request.content)
            return library.Response(raw.status, headers=raw.headers, content=play(raw.chunks))

        return library.AsyncClient(transport=library.MockTransport(handle), **options)

    def openai(self, **options):
        return openai.OpenAI(**_OPTIONS | {"http_client": self.http()} | options)

    def async_openai(self, **options):
        return openai.AsyncOpenAI(**_OPTIONS | {"http_client": self.async_http()} | options)

    def anthropic(self, **options):
        return anthropic.Anthropic(**_OPTIONS | {"http_client": self.http()} | options)

    def async_anthropic(self, **options):
        return anthropic.AsyncAnthropic(**_OPTIONS | {"http_client": self.async_http()} | options)

    def ask(self, *messages, model="gpt-5", **options):
        """Make one call with OpenAI's SDK. A string stands for a user's message."""
        messages = [_as_message(message) for message in messages or [HELLO]]
        return self.openai().chat.completions.create(model=model, messages=messages, **options)

    def serve(self):
        """Start answering on a loopback port, and return its URL."""
        provider = self

        class Handler(QuietHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                raw = provider.answer(self.path, self.headers, body)
                self.send_response(raw.status)
                for name, value in {**raw.headers, "transfer-encoding": "chunked"}.items():
                    self.send_header(name, value)
                self.end_headers()
                try:
                    for chunk in filter(None, _play(raw.chunks)):
                        self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
                    self.wfile.write(b"0\r\n\r\n")
                except OSError:
                    self.close_connection = True

        return self._servers.enter_context(serving(Handler))

    def close(self):
        self._servers.close()


_OPTIONS = {"api_key": "mock", "max_retries": 0}


def _as_message(message):
    if isinstance(message, str):
        return {"role": "user", "content": message}
    return message


def _play(chunks):
    """Yield the bytes among the chunks of a `Raw`, and raise or call the others."""
    for chunk in chunks:
        if isinstance(chunk, BaseException):
            raise chunk
        if callable(chunk):
            chunk()
        else:
            yield chunk


class QuietHandler(BaseHTTPRequestHandler):
    """A handler that logs nothing, even when its client hangs up."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            super().handle()


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def serving(handler, tls=None):
    """Serve HTTP on a loopback port during the block, and yield its URL."""
    with _Server(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(
                server.socket, server_side=True, do_handshake_on_connect=False
            )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
