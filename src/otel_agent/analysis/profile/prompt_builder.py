"""Turning the recorded contexts of a session into prompts whose parts have sources and sizes."""

import math
from collections import Counter

from otel_agent.analysis.profile import definitions, sizing
from otel_agent.analysis.profile.definitions import Definition
from otel_agent.analysis.profile.estimates import Estimate
from otel_agent.analysis.profile.prompts import (
    ATTACHMENT,
    TOOL_DEFINITIONS,
    TOOL_RESULT,
    Hidden,
    Link,
    Origin,
    Part,
    Prompt,
    Source,
)
from otel_agent.analysis.profile.sizing import Earlier, HiddenTokens, NewPart
from otel_agent.analysis.profile.user_messages import Growth, Piece, UserMessages
from otel_agent.analysis.session.histories import HistoryMessage, HistoryNode
from otel_agent.analysis.session.tree import Session
from otel_agent.store.read.records import CallRecord

_ATTACHMENT_ESTIMATE = Estimate(likely=500, most=math.inf)
# With these fields of a request, the provider adds input of its own, or bills the field itself.
_FIELDS_THAT_HIDE_INPUT = (
    "cachedContent",
    "cached_content",
    "conversation",
    "mcp_servers",
    "previous_response_id",
    "prompt",
    "response_format",
)

HeadKey = tuple[str | None, tuple[HistoryMessage, ...]]  # the id of the tools, and system messages


class _OfOneModel:
    """Holds what has been sized for one model. Another model may count the same text otherwise."""

    def __init__(self, empty: Link, root: HistoryNode) -> None:
        self.parts: dict[HistoryMessage, list[Part]] = {}
        self.heads: dict[HeadKey, Link] = {}
        self.histories: dict[HistoryNode, Link] = {root: empty}
        self.latest_call: dict[HeadKey, CallRecord] = {}
        self.unseen_at_the_start: dict[HeadKey, int] = {}


class PromptBuilder:
    """Builds the prompt of each call whose messages are stored."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._histories = session.histories
        self._user_messages = UserMessages(session)
        self._models: dict[str | None, _OfOneModel] = {}
        self._definitions: dict[str | None, list[Definition]] = {}
        self._new_parts: list[NewPart] = []  # of the call that is being built
        self.empty = Link()
        self.prompts: dict[CallRecord, Prompt] = {}
        self.previous: dict[CallRecord, CallRecord] = {}  # the call that each one goes on from
        # A call without usage, such as a failed one, must not settle the size of a message.
        for call in sorted(self._histories.of, key=lambda call: not call.all_input):
            self.prompts[call] = self._build(call)

    def definitions(self, call: CallRecord) -> list[Definition]:
        """Return the tools that a call offered."""
        if call.tools_id not in self._definitions:
            self._definitions[call.tools_id] = definitions.read(self._histories.tools_json(call))
        return self._definitions[call.tools_id]

    def parts_of(self, call: CallRecord, message: HistoryMessage) -> list[Part]:
        """Return the parts of a system message or a tool's definition that a call sent."""
        return self._model_of(call).parts[message]

    def parts_at(self, call: CallRecord, node: HistoryNode) -> list[Part]:
        """Return the parts of a message in a call's history."""
        assert node.parent
        chains = self._model_of(call).histories
        parts = []
        for link in chains[node].upwards():
            if link is chains[node.parent]:
                break
            parts.append(link.part)
        return parts[::-1]

    def _model_of(self, call: CallRecord) -> _OfOneModel:
        name = call.request_model or call.response_model
        if name not in self._models:
            self._models[name] = _OfOneModel(self.empty, self._histories.root)
        return self._models[name]

    def _build(self, call: CallRecord) -> Prompt:
        """Find a call's parts, size the new ones, and only then link them."""
        model = self._model_of(call)
        context = self._histories.of[call]
        head_key = (call.tools_id, context.system)
        self._new_parts = []

        head = model.heads.get(head_key, self.empty)
        head_parts = []
        if head_key not in model.heads:
            head_parts = self._head_parts(call, model)
        growth = self._growth(call, model, head_key)
        history, parts_by_node = self._history_parts(call, model, growth)

        earlier = self._earlier(call, growth)
        hidden = HiddenTokens()
        if call.all_input:
            unlinked = head_parts + [part for parts in parts_by_node.values() for part in parts]
            known = head.end + history.end + sum(part.tokens for part in unlinked)
            request = self._request(call, known, earlier, head_key)
            hidden = _size_with_repeats(request, Counter(unlinked))
            model.unseen_at_the_start.setdefault(head_key, hidden.carried.unseen)
            model.latest_call[head_key] = call
        else:
            sizing.size_by_estimate(self._new_parts)

        head = model.heads[head_key] = head.then_all(head_parts)
        for node, parts in parts_by_node.items():
            history = model.histories[node] = history.then_all(parts)
        return _scaled(Prompt(hidden.carried, head, history, hidden.added), call)

    def _growth(self, call: CallRecord, model: _OfOneModel, head_key: HeadKey) -> Growth | None:
        """Return what a call has added to a growing prompt that was sized for the same model."""
        contexts = self._histories.of
        if contexts[call].tip in model.histories:
            return None
        growth = self._user_messages.growth(call, model.latest_call.get(head_key))
        if growth and contexts[growth.earlier].tip in model.histories:
            return growth
        return None

    def _earlier(self, call: CallRecord, growth: Growth | None) -> Earlier | None:
        """Return the last call with usage that a call goes on from."""
        lineage = self._session.lineage
        earlier = growth.earlier if growth else lineage.previous.get(call)
        while earlier and not earlier.all_input:
            earlier = lineage.previous.get(earlier)
        if earlier is None or earlier not in self.prompts:
            return None
        self.previous[call] = earlier
        return Earlier(earlier, self.prompts[earlier])

    def _request(
        self, call: CallRecord, known_tokens: int, earlier: Earlier | None, head_key: HeadKey
    ) -> sizing.Request:
        contexts = self._histories.of
        unseen_at_the_start = None
        if earlier is None or contexts[call].tip.length < contexts[earlier.call].tip.length:
            unseen_at_the_start = self._model_of(call).unseen_at_the_start.get(head_key)
        return sizing.Request(
            call=call,
            new_parts=self._new_parts,
            known_tokens=known_tokens,
            earlier=earlier,
            unseen_at_the_start=unseen_at_the_start,
            hides_input=earlier is None and self._hides_input(call),
        )

    def _hides_input(self, call: CallRecord) -> bool:
        """Whether a call shows that it was billed for more than its recorded texts."""
        if call.tool_requests and not call.tools_id:
            return True
        if not all(definition.is_function for definition in self.definitions(call)):
            return True
        if call.protocol in ("genai", "openai-completions"):  # neither has such fields
            return False
        frame = self._histories.frame(call)
        return any(frame.get(name) for name in _FIELDS_THAT_HIDE_INPUT)

    def _head_parts(self, call: CallRecord, model: _OfOneModel) -> list[Part]:
        parts = []
        for definition in self.definitions(call):
            origin = Origin(definition.message, call, position=0)
            parts += self._parts(model, Source(TOOL_DEFINITIONS, definition.name), origin)
        for position, message in enumerate(self._histories.of[call].system, 1):
            parts += self._parts(model, Source(message.role), Origin(message, call, position))
        return parts

    def _history_parts(
        self, call: CallRecord, model: _OfOneModel, growth: Growth | None
    ) -> tuple[Link, dict[HistoryNode, list[Part]]]:
        """Return the start of a call's history that is linked, and the parts of the rest."""
        context = self._histories.of[call]
        if growth:
            position = len(context.system) + context.tip.length
            parts = [
                self._new_part(piece.source, Origin(piece.message, call, position))
                for piece in growth.pieces
            ]
            return model.histories[self._histories.of[growth.earlier].tip], {context.tip: parts}

        new_nodes = []
        linked = context.tip
        while linked not in model.histories:
            assert linked.parent
            new_nodes.append(linked)
            linked = linked.parent
        parts_by_node = {}
        for node in reversed(new_nodes):
            position = len(context.system) + node.length
            pieces = self._user_messages.pieces_of(node)
            if not pieces:
                pieces = [Piece(self._source_of(node, call), node.message)]
            parts_by_node[node] = [
                part
                for source, message in pieces
                for part in self._parts(model, source, Origin(message, call, position))
            ]
        return model.histories[linked], parts_by_node

    def _source_of(self, node: HistoryNode, call: CallRecord) -> Source:
        role = node.message.role
        if role == "tool":
            return Source(TOOL_RESULT, node.name)
        if role == "user":
            return self._user_messages.source_of(node, call)
        return Source(role)

    def _parts(self, model: _OfOneModel, source: Source, origin: Origin) -> list[Part]:
        """Return the parts of a message: its text, and then each of its attachments."""
        message = origin.message
        if message not in model.parts:
            parts = [self._new_part(source, origin)]
            for attached in message.attachments:
                part = Part(Source(ATTACHMENT, attached.media_type), origin=origin)
                self._new_parts.append(NewPart(part, _ATTACHMENT_ESTIMATE))
                parts.append(part)
            model.parts[message] = parts
        return model.parts[message]

    def _new_part(self, source: Source, origin: Origin) -> Part:
        part = Part(source, origin=origin)
        self._new_parts.append(NewPart(part, Estimate.of(origin.message.content)))
        return part


def _size_with_repeats(request: sizing.Request, times: Counter[Part]) -> HiddenTokens:
    """Size the new parts of a request, which may hold the same message several times."""
    for index, (part, estimate) in enumerate(request.new_parts):
        if times[part] > 1:
            request.new_parts[index] = NewPart(part, Estimate.sum([estimate] * times[part]))
    hidden = sizing.size_by_usage(request)
    for part, _ in request.new_parts:
        part.tokens //= times[part]
    return hidden


def _scaled(prompt: Prompt, call: CallRecord) -> Prompt:
    """Return a prompt whose tokens are exactly those that its call was billed for."""
    if call.all_input is None:
        return prompt
    if not prompt.size:
        return Prompt(Hidden(unseen=call.all_input), prompt.head, prompt.history)
    scale = call.all_input / prompt.size
    return Prompt(prompt.carried, prompt.head, prompt.history, prompt.added, scale)
