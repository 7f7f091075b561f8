"""A view's data as a page or as JSON."""

import functools
import re
import shlex
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from datetime import UTC, tzinfo
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
import msgspec
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from otel_agent.analysis import times, words
from otel_agent.protocols import lenient_json
from otel_agent.protocols.attachments import PLAIN_IMAGES
from otel_agent.web import charts, inputs, outline

_zone: ContextVar[tzinfo] = ContextVar(
    "otel_agent.zone"
)  # of the page that is being rendered, for its macros too
_CORE_TEMPLATES = "otel_agent.web"
View = Callable[[Request], Any]

# A page drops these or obeys them, so they are spelled out.
_INVISIBLE = re.compile(
    "[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def _visible(value: Any) -> Any:
    if type(value) is not str:
        return "" if value is None else value
    return _INVISIBLE.sub(lambda match: match[0].encode("unicode_escape").decode(), value)


def _pretty(value: Any) -> str:
    return (
        value if type(value) is str else msgspec.json.format(lenient_json.encode(value), indent=2)
    )


def _clock(ts: str, short: bool) -> str:
    """A short one leaves out this year, or else the time."""
    whole = times.clock(ts, _zone.get())
    return (
        (whole[5:16] if whole[:4] == str(time.gmtime().tm_year) else whole[:10]) if short else whole
    )


@functools.cache
def _templates(package: str) -> jinja2.Environment:
    """Return the templates of a package, which may extend those of the core pages."""
    loaders = [jinja2.PackageLoader(package), jinja2.PackageLoader(_CORE_TEMPLATES)]
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    _WORDINGS = (
        "dollars",
        "number",
        "duration",
        "excerpt",
        "times",
        "mean",
        "growth",
        "score",
        "size",
    )
    templates.filters |= {name: getattr(words, name) for name in _WORDINGS}
    templates.filters |= {
        "counted": words.count,
        "percent": lambda share: words.UNKNOWN if share is None else words.percent(share),
        "whole_percent": words.whole_percent,
        "pretty": _pretty,
        "clock": _clock,
        "saving": lambda usd: (
            f"saved {words.dollars(usd)}" if usd >= 0 else f"cost {words.dollars(-usd)} extra"
        ),
        "shell": shlex.quote,
        "twice": lambda values: [(value, value) for value in values],
        "segment": functools.partial(quote, safe=""),
    }
    templates.globals |= {
        "charts": charts,
        "outline": outline,
        "change": words.change,
        "plain_images": PLAIN_IMAGES,
        "zone": _zone.get,
    }
    return templates


def base(request: Request) -> str:
    return quote(request.scope.get("root_path", ""))


def page(
    request: Request,
    name: str,
    status: int = 200,
    headers: Mapping[str, str] | None = None,
    templates: str = _CORE_TEMPLATES,
    **values: Any,
) -> Response:
    given, root = (
        {key: value for key, value in request.query_params.items() if value},
        base(request),
    )
    conditions = [one for one in request.query_params.getlist("where") if one]

    def link(path: str, keep: tuple[str, ...] | None = (), **changes: object) -> str:
        """`keep` names the parameters to carry over; None is all of them."""
        kept: Mapping[str, object] = (
            given if keep is None else {key: given[key] for key in (*keep, "tz") if key in given}
        )
        kept = (
            {**kept, "where": conditions}
            if conditions and (keep is None or "where" in keep)
            else kept
        )
        kept = {} if path.startswith("/static/") else kept
        query = urlencode(
            {key: value for key, value in {**kept, **changes}.items() if value}, doseq=True
        )
        return f"{root}{path}?{query}" if query else root + path

    origin = f"http{'s' * inputs.is_over_tls(request)}://{inputs.public_host(request)}"
    values |= {name: getattr(request.state, name, None) for name in ("signed_in", "setup")}
    _zone.set(inputs.zone(request) if status == 200 else UTC)
    html = (
        _templates(templates)
        .get_template(f"{name}.html")
        .render(values, link=link, given=given, conditions=conditions, page=name, origin=origin)
    )
    return HTMLResponse(html, status, headers)


def json(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def routes(
    path: str, view: View, *, api_path: str | None = None, templates: str = _CORE_TEMPLATES
) -> list[Route]:
    """Return the two routes of a view: its page, and the same data as JSON under /api.

    The page's template has the view's name, and is in the package that `templates` names.
    """

    def as_page(request: Request) -> Response:
        return page(request, view.__name__, templates=templates, data=view(request))

    def as_json(request: Request) -> Response:
        return json(times.localized(view(request), inputs.zone(request)))

    return [Route(path, as_page), Route(f"/api{api_path or path}", as_json)]


def error(
    request: Request, status: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    if inputs.wants_page(request):
        return page(request, "error", status, headers, code=status, message=message)
    return json({"error": message}, status, headers)
