"""Set up OpenTelemetry's exporter for HTTP or for gRPC.

The exporter reads the standard `OTEL_EXPORTER_OTLP_*` variables itself, such as those for headers
and certificates. Only the exporter that is needed gets imported, since each takes long to import.
"""

import importlib
import os
import random
import ssl
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from opentelemetry.sdk.trace.export import SpanExporter

from otel_agent.base.guard import guard, warn_once
from otel_agent.base.import_hooks import after_import
from otel_agent.settings import Settings

if TYPE_CHECKING:
    import requests

GRPC = "grpc"
HTTP = "http/protobuf"

_USUAL_GRPC_PORT = 4317
_TRACES_PATH = "/v1/traces"
_EXPORTER_PACKAGE = "opentelemetry.exporter.otlp"
_MODULES_TO_PRELOAD = {
    GRPC: [f"{_EXPORTER_PACKAGE}.proto.grpc.trace_exporter"],
    # The last two are imported by `requests` when it first sends.
    HTTP: [f"{_EXPORTER_PACKAGE}.proto.http.trace_exporter", "requests", "netrc", "encodings.idna"],
}


def address(endpoint: str) -> str:
    """Return the endpoint's host and port, without any user name or password."""
    if "//" not in endpoint:
        endpoint = f"//{endpoint}"
    return urlsplit(endpoint).netloc.rpartition("@")[2]


def protocol(settings: Settings) -> str:
    """Return the protocol that the variables name, or else the one that the port suggests."""
    name = _variable("PROTOCOL").lower()
    if name in (GRPC, HTTP):
        return name
    if name:
        warn_once(
            f"the OTLP protocol {name!r} is not supported; using {HTTP} (the other is {GRPC})"
        )
        return HTTP
    if address(settings.otlp_endpoint or "").endswith(f":{_USUAL_GRPC_PORT}"):
        return GRPC
    return HTTP


def _variable(name: str) -> str:
    """Return the value of OTLP's variable for traces, or else of the one for all signals."""
    for_traces = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}", "").strip()
    return for_traces or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "").strip()


def preload(settings: Settings) -> None:
    """Import all that exporting needs, and keep those imports from affecting the program.

    Our sending thread must not import anything. A child that was forked meanwhile would inherit
    the import's lock, which nobody would ever release.
    """
    for name in _MODULES_TO_PRELOAD[protocol(settings)]:
        importlib.import_module(name)
    _protect_random_sequence()
    after_import("gevent.events", _listen_to_gevent)


def _protect_random_sequence() -> None:
    """Give the exporter a generator of its own for the jitter of its retries.

    It would draw from `random` even for a batch that succeeds, and so change the sequence of a
    seeded program.
    """
    for name, module in sys.modules.copy().items():
        if name.startswith(_EXPORTER_PACKAGE) and getattr(module, "random", None) is random:
            vars(module)["random"] = random.SystemRandom()


def _listen_to_gevent(events: ModuleType) -> None:
    if _update_urllib3_ssl_class not in events.subscribers:
        events.subscribers.append(_update_urllib3_ssl_class)


def _update_urllib3_ssl_class(_event: object) -> None:
    """Point urllib3 at the current `SSLContext`, which gevent may just have replaced.

    The HTTP exporter imports urllib3, perhaps before the program patches with gevent. With the
    earlier class, every HTTPS request through urllib3, the program's too, ends in RecursionError.
    """
    with guard:
        urllib3_ssl = sys.modules.get("urllib3.util.ssl_")
        if urllib3_ssl and urllib3_ssl.SSLContext.__module__ == "ssl":
            vars(urllib3_ssl)["SSLContext"] = ssl.SSLContext


def make_exporter(settings: Settings, timeout: float) -> SpanExporter:
    """Return a new exporter, which spends up to `timeout` seconds on a batch and its retries."""
    if protocol(settings) == GRPC:
        return _grpc_exporter(settings, timeout)
    return _http_exporter(settings, timeout)


def _grpc_exporter(settings: Settings, timeout: float) -> SpanExporter:
    from grpc import Compression
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

    endpoint = settings.otlp_endpoint or ""
    scheme = urlsplit(endpoint).scheme
    if scheme in ("http", "https"):
        endpoint = f"{scheme}://{address(endpoint)}"
    # Left to read the variable, the exporter would raise an error for "none" and "deflate".
    compressions = {"gzip": Compression.Gzip, "deflate": Compression.Deflate}
    compression = compressions.get(_variable("COMPRESSION").lower(), Compression.NoCompression)
    return OTLPSpanExporter(endpoint=endpoint, timeout=timeout, compression=compression)


def _http_exporter(settings: Settings, timeout: float) -> SpanExporter:
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    url = settings.otlp_endpoint or ""
    # By the standard, the variable for traces holds a whole URL, and the general one only a base.
    if settings.sources["otlp_endpoint"] != "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT":
        url = url.rstrip("/").removesuffix(_TRACES_PATH) + _TRACES_PATH
    if _has_credential_provider():  # the exporter gets its session from that plug-in
        return OTLPSpanExporter(endpoint=url, timeout=timeout)
    return OTLPSpanExporter(endpoint=url, timeout=timeout, session=_redirecting_session())


def _has_credential_provider() -> bool:
    for_traces = os.environ.get("OTEL_PYTHON_EXPORTER_OTLP_HTTP_TRACES_CREDENTIAL_PROVIDER")
    return bool(for_traces or os.environ.get("OTEL_PYTHON_EXPORTER_OTLP_HTTP_CREDENTIAL_PROVIDER"))


def _redirecting_session() -> "requests.Session":
    """Return a session that always follows redirects.

    Recent exporters do not follow one, yet report success. The spans would be lost without a word.
    """
    import requests

    class RedirectingSession(requests.Session):
        def request(self, *args: Any, **kwargs: Any) -> requests.Response:
            kwargs["allow_redirects"] = True
            return super().request(*args, **kwargs)

    return RedirectingSession()
