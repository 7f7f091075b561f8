"""Turning OTLP's attributes into plain Python values, within the limits on memory."""

import re
from typing import Any

from otel_agent.protocols import excerpts
from otel_agent.receiver.otlp import splitting
from otel_agent.tracing.values import cut

# Python keeps a text with an emoji in four bytes a character, and translating a span makes several
# copies of it. So such texts are cut in a span that is larger than this.
MAX_EMOJI_SPAN_BYTES = 8 << 20

_SCALARS = ("string_value", "int_value", "double_value", "bool_value")
_SHORT_TEXT_CHARACTERS = 1000
# A character beyond U+FFFF, or the start of its escape in JSON
_EMOJI = re.compile(r"[\U00010000-\U0010ffff]|\\u[dD][89abAB]")
_JSON_START = re.compile(r'\s*(?:\[\s*[{\["]|{\s*"|")')  # such as [{ or {" or "


class ValueReader:
    """Reads the values of one export, and counts them."""

    def __init__(self) -> None:
        self.count = 0
        self.cut_texts = 0
        self._share_to_keep = 1.0  # of each text with an emoji, in the span that is being read

    def start_span(self, size: int) -> None:
        """Say how many bytes the span has whose values are read next."""
        self._share_to_keep = MAX_EMOJI_SPAN_BYTES / max(size, MAX_EMOJI_SPAN_BYTES)

    def add_to_count(self, values: int) -> None:
        """Count some values before they are read. Raise TooLarge if the export has too many."""
        self.count += values
        if self.count > splitting.MAX_VALUES:
            raise splitting.TooLarge(splitting.MAX_VALUES, "values")

    def attributes(self, pairs: Any) -> dict[str, Any]:
        """Read a list of `KeyValue` messages. One without a value is left out."""
        self.add_to_count(len(pairs))
        attributes = {}
        keeps_texts_whole = self._share_to_keep == 1
        for pair in pairs:
            # Most values are texts, and taking one is quicker than first asking for its type.
            if keeps_texts_whole:
                text = pair.value.string_value
                if text:
                    attributes[pair.key] = text
                    continue
            value = self.value(pair.value)
            if value is not None:
                attributes[pair.key] = value
        return attributes

    def value(self, message: Any) -> Any:
        """Read an `AnyValue` message."""
        kind = message.WhichOneof("value")
        if kind == "string_value" and self._share_to_keep < 1:
            return self._shortened(message.string_value)
        if kind in _SCALARS:
            return getattr(message, kind)
        if kind == "array_value":
            items = message.array_value.values
            self.add_to_count(len(items))
            return [self.value(item) for item in items]
        if kind == "kvlist_value":
            pairs = message.kvlist_value.values
            self.add_to_count(len(pairs))
            return {pair.key: self.value(pair.value) for pair in pairs}
        if kind == "bytes_value":
            return f"<{len(message.bytes_value)} bytes>"
        return None

    def _shortened(self, text: str) -> str:
        """Cut a text of a large span if it holds an emoji. JSON stays valid."""
        if len(text) <= _SHORT_TEXT_CHARACTERS or not _EMOJI.search(text):
            return text
        self.cut_texts += 1
        if not _JSON_START.match(text):
            return cut(text, int(len(text) * self._share_to_keep))
        data = text.encode()
        del text  # it takes four times the memory of `data`
        return bytes(excerpts.shortened(data, int(len(data) * self._share_to_keep))).decode()
