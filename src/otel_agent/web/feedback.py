"""The routes through which a reader writes comments and scores."""

from msgspec import Struct
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from otel_agent.analysis.pages.chat_page import find_chat
from otel_agent.analysis.session.chat_in_session import load_chat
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
    previous: str | None = None  # the comment that its writer started from


class _Score(Struct):
    trace_id: str
    name: str
    value: bool | float | str
    comment: str | None = None


class _Thumb(Struct):
    up: bool | None  # the form sends "null" to take a thumb back


class Feedback:
    """Stores comments and scores, which come from a page's form or as JSON."""

    def __init__(self, chosen: Settings, path: str) -> None:
        self._path = path
        self._keeps_text = chosen.content
        self._redactor = Redactor(chosen.redact).learn_environment()

    def routes(self) -> list[Route]:
        return [
            Route("/chats/{id:int}/comment", self.comment, methods=["POST"]),
            Route("/chats/{id:int}/thumb", self.thumb, methods=["POST"]),
            Route("/api/scores", self.score, methods=["POST"]),
            Route("/api/chats/{id:int}/comment", self.comment, methods=["PUT"]),
        ]

    async def comment(self, request: Request) -> Response:
        """Save a chat's comment, or answer 409 if somebody has changed it meanwhile."""
        posted = await inputs.posted(request, _Comment, "a comment")
        chat_id = inputs.row_id(request)
        text = posted.comment.replace("\r\n", "\n").strip()
        newer = await run_in_threadpool(self._save_comment, chat_id, text, posted.previous)
        if newer is not None:
            return _conflict(request, chat_id, text, newer)
        if inputs.wants_page(request):
            return _back_to_the_chat(request)
        return rendering.json({"comment": text})

    async def score(self, request: Request) -> Response:
        """Save a score that a program sends, and answer with it as it was stored."""
        posted = await inputs.posted(request, _Score, "a score")
        stored = await run_in_threadpool(self._save_score, posted, source="http")
        return rendering.json(stored)

    async def thumb(self, request: Request) -> Response:
        """Save a thumb from a chat's page as a score, or take it back."""
        thumb = await inputs.posted(request, _Thumb, "a thumb")
        chat = await run_in_threadpool(self._traced_chat, inputs.row_id(request))
        await run_in_threadpool(self._save_thumb, chat, thumb.up)
        return _back_to_the_chat(request)

    def _save_thumb(self, chat: ChatRecord, up: bool | None) -> None:
        trace_id = str(chat.trace_id)
        turn = self._turn_of(chat)
        if up is None:
            with open_database(self._path) as database:
                database.write(lambda store: scores.withdraw_thumbs(store, trace_id, turn))
        else:
            self._save_score(_Score(trace_id, THUMBS, up), scores.FROM_A_PAGE, chat_span_id=turn)

    def _turn_of(self, chat: ChatRecord) -> str | None:
        """Return the span id of a chat's request, if its trace is a conversation of several."""
        with snapshot_or_empty(self._path) as store:
            if lookup.count_requests(store, str(chat.trace_id)) < 2:
                return None
            *_, request = load_chat(store, chat).chat.ancestors()
        return request.record.span_id

    def _traced_chat(self, chat_id: int) -> ChatRecord:
        """Return a chat, or refuse if it has no trace id."""
        with snapshot_or_empty(self._path) as store:
            chat = find_chat(store, chat_id)
        if not chat.trace_id:
            raise HTTPException(
                400, "This chat has no trace id, which comments and scores are stored under."
            )
        return chat

    def _save_comment(self, chat_id: int, text: str, previous: str | None) -> str | None:
        """Save a comment. If the stored one is no longer `previous`, return that one instead."""
        chat = self._traced_chat(chat_id)
        trace_id = str(chat.trace_id)
        with open_database(self._path) as database:
            return database.write(
                lambda store: comments.write(store, trace_id, chat.scenario_id, text, previous)
            )

    def _save_score(
        self, posted: _Score, source: str, chat_span_id: str | None = None
    ) -> scores.Score:
        """Check, redact and save a score. Its chat need not have reached the store yet."""
        try:
            name, value, label = rules.rating(posted.name, posted.value)
        except ValueError as error:
            raise _score_refusal(error) from None
        trace_id = self._checked_trace_id(posted.trace_id)
        if len(posted.comment or "") > rules.MAX_COMMENT_CHARACTERS:
            raise _score_refusal(
                f"its comment is over the limit of {rules.MAX_COMMENT_CHARACTERS:,} characters"
            )
        comment = posted.comment if self._keeps_text else None
        name, label, comment = self._redactor.value([name, label, comment])
        score = scores.Score(
            trace_id, name, value, label, comment, source, chat_span_id=chat_span_id
        )
        with open_database(self._path) as database:
            return database.write(lambda store: scores.add(store, score))

    def _checked_trace_id(self, given: str) -> str:
        """Return the id to store a score under. A stored id may have any form, as RA-H's do."""
        with snapshot_or_empty(self._path) as store:
            if lookup.first_chat(store, as_text(given) or ""):
                return given
        try:
            return rules.trace_id(given)
        except ValueError as error:
            raise _score_refusal(error) from None


def _score_refusal(reason: object) -> HTTPException:
    return HTTPException(400, f"The score was not stored, because {reason}.")


def _conflict(request: Request, chat_id: int, text: str, newer: str) -> Response:
    """Answer a comment that was not saved, with the newer one that stands in its way."""
    if inputs.wants_page(request):
        return rendering.page(
            request, "conflict", status=409, chat_id=chat_id, said=text, newer=newer
        )
    body = {"error": "Somebody has changed this comment meanwhile.", "comment": newer}
    return rendering.json(body, status=409)


def _back_to_the_chat(request: Request) -> Response:
    url = f"{rendering.base(request)}/chats/{inputs.row_id(request)}"
    if request.url.query:
        url += f"?{request.url.query}"
    return RedirectResponse(url, status_code=303)
