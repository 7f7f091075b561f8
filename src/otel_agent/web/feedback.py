"""What a reader writes: comments and scores."""

from msgspec import Struct
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from otel_agent.analysis.pages.chat_page import find_chat
from otel_agent.base.redaction import Redactor
from otel_agent.rules import scores as rules
from otel_agent.settings import Settings
from otel_agent.store import comments, scores
from otel_agent.store.db.database import open_database
from otel_agent.store.db.rows import as_text
from otel_agent.store.db.snapshots import snapshot_or_empty
from otel_agent.store.read import lookup
from otel_agent.store.read.records import ChatRecord
from otel_agent.web import inputs, rendering

THUMBS = "thumbs"


class _Comment(Struct):
    comment: str
    previous: str | None = None  # the one that its writer started from


class _Score(Struct):
    trace_id: str
    name: str
    value: bool | float | str
    comment: str | None = None


class _Thumb(Struct):
    up: bool


class Feedback:
    def __init__(self, chosen: Settings, path: str) -> None:
        self._path, self._keeps_text = path, chosen.content
        self._redactor = Redactor(chosen.redact).learn_environment()

    def routes(self) -> list[Route]:
        return [
            Route("/chats/{id:int}/comment", self.comment, methods=["POST"]),
            Route("/chats/{id:int}/thumb", self.thumb, methods=["POST"]),
            Route("/api/scores", self.score, methods=["POST"]),
            Route("/api/chats/{id:int}/comment", self.comment, methods=["PUT"]),
        ]

    async def comment(self, request: Request) -> Response:
        given, chat_id = await inputs.posted(request, _Comment, "a comment"), inputs.row_id(request)
        said = given.comment.replace("\r\n", "\n").strip()
        newer = await run_in_threadpool(self._save_comment, chat_id, said, given.previous)
        if newer is None:
            return (
                _back_to_the_chat(request)
                if inputs.wants_page(request)
                else rendering.json({"comment": said})
            )
        if inputs.wants_page(request):
            return rendering.page(request, "conflict", 409, chat_id=chat_id, said=said, newer=newer)
        return rendering.json(
            {"error": "Somebody has changed this comment meanwhile.", "comment": newer}, 409
        )

    async def score(self, request: Request) -> Response:
        return rendering.json(
            await run_in_threadpool(
                self._save_score, await inputs.posted(request, _Score, "a score"), "http"
            )
        )

    async def thumb(self, request: Request) -> Response:
        thumb, chat = (
            await inputs.posted(request, _Thumb, "a thumb"),
            await run_in_threadpool(self._chat, inputs.row_id(request)),
        )
        await run_in_threadpool(
            self._save_score, _Score(str(chat.trace_id), THUMBS, thumb.up), "page"
        )
        return _back_to_the_chat(request)

    def _chat(self, chat_id: int) -> ChatRecord:
        with snapshot_or_empty(self._path) as store:
            chat = find_chat(store, chat_id)
        if not chat.trace_id:
            raise HTTPException(
                400, "This chat has no trace id, which comments and scores are stored under."
            )
        return chat

    def _save_comment(self, chat_id: int, said: str, previous: str | None) -> str | None:
        chat = self._chat(chat_id)
        with open_database(self._path) as database:
            trace_id = str(chat.trace_id)
            return database.write(
                lambda store: comments.write(store, trace_id, chat.scenario_id, said, previous)
            )

    def _save_score(self, given: _Score, source: str) -> scores.Score:
        """Its chat may still be on its way."""
        with snapshot_or_empty(self._path) as store:
            is_known = lookup.first_chat(
                store, as_text(given.trace_id) or ""
            )  # RA-H's ids have another form
        try:
            name, value, label = rules.rating(given.name, given.value)
            trace_id = given.trace_id if is_known else rules.trace_id(given.trace_id)
            if len(given.comment or "") > rules.MAX_COMMENT_CHARACTERS:
                raise ValueError(
                    f"its comment is over the limit of {rules.MAX_COMMENT_CHARACTERS:,} characters"
                )
        except ValueError as error:
            raise HTTPException(400, f"The score was not stored, because {error}.") from None
        name, label, comment = self._redactor.value(
            [name, label, given.comment if self._keeps_text else None]
        )
        with open_database(self._path) as database:
            return database.write(
                lambda store: scores.add(
                    store, scores.Score(trace_id, name, value, label, comment, source)
                )
            )


def _back_to_the_chat(request: Request) -> Response:
    query = f"?{request.url.query}" * bool(request.url.query)
    return RedirectResponse(f"{rendering.base(request)}/chats/{inputs.row_id(request)}{query}", 303)
