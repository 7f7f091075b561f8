"""Reading the call to send again."""

from msgspec import Struct

from otel_agent.analysis.reports import call_list
from otel_agent.analysis.session import histories
from otel_agent.analysis.session.tree import Session
from otel_agent.protocols import lenient_json
from otel_agent.protocols.lenient_json import Object
from otel_agent.rerun.errors import CannotRerun
from otel_agent.rerun.replies import Reply
from otel_agent.store.read import contents


class RecordedCall(Struct):
    session_id: str
    number: int
    agent: str | None
    provider: str | None
    protocol: str
    model: str | None  # that was asked for
    request: Object
    reply: Reply


def read(session: Session, given: str) -> RecordedCall:
    """Read a session's call by its number or id. Raises NotFound or CannotRerun."""
    call = session.call(given)
    obstacle = call_list.why_it_cannot_be_rerun(call)
    if obstacle:
        raise CannotRerun(obstacle)
    request = lenient_json.decode(contents.read_request_body(session.store, call) or b"")
    if type(request) is not dict:
        raise CannotRerun("its request was not stored whole")

    reply = Reply.of(histories.response(session.store, call))
    reply.error = call.error
    reply.http_status = call.http_status
    reply.take_figures(call)
    chat = session.chat_of.get(call)
    return RecordedCall(
        session_id=session.id,
        number=session.call_numbers[call],
        agent=chat.record.helper_name if chat else None,
        provider=call.provider,
        protocol=call.protocol or "",
        model=call.request_model,
        request=request,
        reply=reply,
    )
