"""Turns a view's data into a page or into JSON."""

from collections.abc import Callable, Mapping
from datetime import UTC
from typing import Any
from urllib.parse import quote, urlencode

import msgspec
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from otel_agent.analysis import times
from otel_agent.web import inputs, templating
from otel_agent.web.templating import CORE_TEMPLATES

View = Callable[[Request], Any]


def base(request: Request) -> str:
    """Return the prefix at which the application is mounted, quoted for a URL."""
    return quote(request.scope.get("root_path", ""))


class _Links:
    """Makes a page's links, which can carry over the parameters of the page's own URL."""

    def __init__(self, request: Request) -> None:
        self._base = base(request)
        self.parameters = {name: value for name, value in request.query_params.items() if value}
        # `where` is the only parameter that may be repeated.
        self.conditions = [text for text in request.query_params.getlist("where") if text]

    def link(self, path: str, keep: tuple[str, ...] | None = (), **changes: object) -> str:
        """Return the URL of a path.

        `keep` names the parameters to carry over besides `tz`, and None keeps them all. `changes`
        sets parameters, and an empty value removes one.
        """
        parameters = changes
        if not path.startswith("/static/"):
            parameters = self._kept(keep) | changes
        query = urlencode({name: value for name, value in parameters.items() if value}, doseq=True)
        if query:
            return f"{self._base}{path}?{query}"
        return self._base + path

    def session_link(
        self, name: str, keep: tuple[str, ...] | None = (), under: str = "", **changes: object
    ) -> str:
        """Return the URL of a session. Browsers and proxies rewrite paths such as `a/../b`."""
        parts = name.replace("\\", "/").split("/")
        if name.isprintable() and all(part.strip(".") for part in parts):
            return self.link(f"{under}/sessions/{quote(name, safe='')}", keep, **changes)
        return self.link(f"{under}/session", keep, **changes, id=name)

    def _kept(self, keep: tuple[str, ...] | None) -> dict[str, object]:
        kept: dict[str, object]
        if keep is None:
            kept = dict(self.parameters)
        else:
            names = (*keep, "tz")
            kept = {name: self.parameters[name] for name in names if name in self.parameters}
        keeps_conditions = keep is None or "where" in keep
        if keeps_conditions and self.conditions:
            kept["where"] = self.conditions
        return kept


def page(
    request: Request,
    name: str,
    status: int = 200,
    headers: Mapping[str, str] | None = None,
    templates: str = CORE_TEMPLATES,
    **values: Any,
) -> Response:
    """Render the template `name`, from the package that `templates` names, with these values."""
    try:
        templating.page_zone.set(inputs.zone(request))
    except inputs.BadParameter:
        if status == 200:
            raise
        templating.page_zone.set(UTC)
    links = _Links(request)
    scheme = "https" if inputs.is_over_tls(request) else "http"
    template = templating.environment(templates).get_template(f"{name}.html")
    html = template.render(
        values,
        page=name,
        link=links.link,
        session_link=links.session_link,
        given=links.parameters,
        conditions=links.conditions,
        origin=f"{scheme}://{inputs.public_host(request)}",
        signed_in=getattr(request.state, "signed_in", None),
        setup=getattr(request.state, "setup", None),
    )
    return HTMLResponse(html, status, headers)


def json(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Return a value as a JSON response."""
    return Response(msgspec.json.encode(value), status, headers, media_type="application/json")


def routes(
    path: str,
    view: View,
    *,
    api_path: str | None = None,
    templates: str = CORE_TEMPLATES,
    has_filters: bool = False,
) -> list[Route]:
    """Return the two routes of a view: its page, and the same data as JSON under /api.

    The page's template has the view's name, and is in the package that `templates` names. A page
    that `has_filters` keeps them after a mistake, and shows that in place of its data.
    """

    def as_page(request: Request) -> Response:
        try:
            data = view(request)
        except inputs.BadParameter as mistake:
            if not has_filters or mistake.name == "tz":  # every link would carry that one on
                raise
            return page(request, view.__name__, 400, data=None, mistake=mistake)
        return page(request, view.__name__, templates=templates, data=data, mistake=None)

    def as_json(request: Request) -> Response:
        return json(times.localized(view(request), inputs.zone(request)))

    return [Route(path, as_page), Route(f"/api{api_path or path}", as_json)]


def error(
    request: Request, status: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    """Return an error as a page for a browser, or as JSON for a program."""
    if inputs.wants_page(request):
        return page(request, "error", status, headers, code=status, message=message)
    return json({"error": message}, status, headers)
