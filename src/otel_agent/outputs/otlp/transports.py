"""Sending one OTLP request, over HTTP or gRPC."""

import email.utils
import gzip
import importlib
import logging
import os
import re
import ssl
import sys
import time
import zlib
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from opentelemetry.util.re import parse_env_headers

from otel_agent.base import protobuf_fields
from otel_agent.base.guard import warn_once
from otel_agent.settings import Settings

_HTTP_PATH = "/v1/traces"
_GRPC_METHOD = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_PASSING_CODES = (
    "CANCELLED",
    "DEADLINE_EXCEEDED",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNAVAILABLE",
    "DATA_LOSS",
)
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "gzip": gzip.compress,
    "deflate": zlib.compress,
}
_TLS_FILES = ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE")

_is_sending = ContextVar("otel_agent.sending_otlp", default=False)


class NotSent(Exception):
    def __init__(self, reason: str, *, may_pass: bool, asked_to_wait: float | None = None) -> None:
        super().__init__(reason)
        self.may_pass, self.asked_to_wait = may_pass, asked_to_wait


class Endpoint(NamedTuple):
    url: str
    is_whole: bool  # so that no path is added
    timeout: float


def option(name: str) -> str:
    """The variable for traces, else the one for all signals."""
    for_traces = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}", "").strip()
    return for_traces or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "").strip()


def address(endpoint: str) -> str:
    """Host and port, without credentials."""
    return urlsplit(endpoint if "//" in endpoint else f"//{endpoint}").netloc.rpartition("@")[2]


def protocol(chosen: Settings) -> str:
    named = option("PROTOCOL").lower()
    if named not in ("", "grpc", "http/protobuf"):
        warn_once(
            f"the OTLP protocol {named!r} is not supported; using http/protobuf (the other is grpc)"
        )
    is_grpc = named == "grpc" if named else address(chosen.otlp_endpoint or "").endswith(":4317")
    return "grpc" if is_grpc else "http/protobuf"


def preload(chosen: Settings) -> None:
    """On the caller's thread. A child that is forked while our thread imports would inherit a lock for ever."""
    if protocol(chosen) == "grpc":
        importlib.import_module("grpc")
    else:
        importlib.import_module("httpx2").Client().close()
        importlib.import_module("encodings.idna")


def connect(chosen: Settings, timeout: float) -> "Http | Grpc":
    """Raises NotSent."""
    is_whole = chosen.sources["otlp_endpoint"] == "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
    try:
        return (Grpc if protocol(chosen) == "grpc" else Http)(
            Endpoint(chosen.otlp_endpoint or "", is_whole, timeout)
        )
    except OSError as error:
        raise NotSent(
            f"cannot be used without its certificate or key ({error})", may_pass=False
        ) from None


def _headers() -> dict[str, str]:
    return {"user-agent": "otel-agent", **parse_env_headers(option("HEADERS"), liberal=True)}


def _is_the_programs(_: logging.LogRecord) -> bool:
    """httpx2 logs each request with its URL."""
    return not _is_sending.get()


class Http:
    def __init__(self, endpoint: Endpoint) -> None:
        import httpx2

        url, compression = endpoint.url, option("COMPRESSION").lower()
        self._url = (
            url if endpoint.is_whole else url.rstrip("/").removesuffix(_HTTP_PATH) + _HTTP_PATH
        )
        self._compress = _COMPRESSORS.get(compression)
        headers = _headers() | {"content-type": "application/x-protobuf"}
        headers |= {"content-encoding": compression} if self._compress else {}
        authority, key, certificate = map(option, _TLS_FILES)
        authority = authority or os.environ.get(
            "REQUESTS_CA_BUNDLE", ""
        )  # as OpenTelemetry's own exporter does
        is_plain = (
            authority or "gevent" in sys.modules
        )  # which cannot patch httpx2's own kind of context
        tls = (
            ssl.create_default_context(cafile=authority or None)
            if is_plain
            else httpx2.create_ssl_context()
        )
        if certificate:
            tls.load_cert_chain(certificate, key or None)
        self._client = httpx2.Client(
            headers=headers, timeout=endpoint.timeout, verify=tls, follow_redirects=True
        )
        logging.getLogger("httpx2").addFilter(_is_the_programs)

    def send(self, body: bytes) -> bytes:
        """Return the response's body. Raises NotSent."""
        import httpx2

        before = _is_sending.set(True)
        try:
            response = self._client.post(
                self._url, content=self._compress(body) if self._compress else body
            )
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            may_pass = isinstance(
                error, httpx2.TimeoutException | httpx2.NetworkError | httpx2.RemoteProtocolError
            )
            raise NotSent(f"does not answer ({type(error).__name__})", may_pass=may_pass) from None
        finally:
            _is_sending.reset(before)
        if not response.is_success:
            status, wait = (
                response.status_code,
                _retry_after(response.headers.get("retry-after", "")),
            )
            raise NotSent(
                f"refuses our spans with {status}",
                may_pass=status in _PASSING_STATUSES,
                asked_to_wait=wait,
            )
        return response.content

    def close(self) -> None:
        self._client.close()


def _retry_after(header: str) -> float | None:
    if re.fullmatch(r"\d+(\.\d+)?", header.strip()):
        return float(header)
    date = email.utils.parsedate_tz(header)
    return date and max(0, email.utils.mktime_tz(date) - time.time())


class Grpc:
    def __init__(self, endpoint: Endpoint) -> None:
        import grpc

        scheme, headers, self._timeout = urlsplit(endpoint.url).scheme, _headers(), endpoint.timeout
        target = address(endpoint.url) if scheme in ("http", "https") else endpoint.url
        options = [("grpc.primary_user_agent", headers.pop("user-agent"))]
        compression = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}.get(
            option("COMPRESSION").lower()
        )
        is_plain = (
            scheme != "https"
            and (option("INSECURE").lower() or str(scheme == "http").lower()) == "true"
        )
        if is_plain:
            self._channel = grpc.insecure_channel(target, options, compression)
        else:
            files = (Path(path).read_bytes() if path else None for path in map(option, _TLS_FILES))
            self._channel = grpc.secure_channel(
                target, grpc.ssl_channel_credentials(*files), options, compression
            )
        self._export, self._metadata = (
            self._channel.unary_unary(_GRPC_METHOD),
            tuple(headers.items()),
        )

    def send(self, body: bytes) -> bytes:
        """Return the response's body. Raises NotSent."""
        import grpc

        try:
            return bytes(self._export(body, timeout=self._timeout, metadata=self._metadata))
        except grpc.RpcError as error:
            code, wait = error.code().name, _retry_delay(dict(error.trailing_metadata() or ()))
            may_pass = code in _PASSING_CODES or wait is not None
            raise NotSent(
                f"does not take our spans ({code})", may_pass=may_pass, asked_to_wait=wait
            ) from None

    def close(self) -> None:
        self._channel.close()


def _retry_delay(metadata: dict[str, bytes]) -> float | None:
    """From a google.rpc.RetryInfo, which comes alone or among the details of a google.rpc.Status."""
    parts = protobuf_fields.parts
    infos = [memoryview(metadata.get("google.rpc.retryinfo-bin", b""))]
    for detail in parts(metadata.get("grpc-status-details-bin", b""), 3):
        infos += (
            parts(detail, 2)
            if b"".join(parts(detail, 1)).endswith(b"/google.rpc.RetryInfo")
            else []
        )
    for duration in (duration for info in infos for duration in parts(info, 1)):
        numbers = {
            number: value
            for number, value in protobuf_fields.fields(duration)
            if isinstance(value, int)
        }
        return numbers.get(1, 0) + numbers.get(2, 0) / 1e9
    return None
