"""Guessing the tokens of a text without a tokenizer.

A guess only divides what the usage of the calls leaves open, and tells when a call was billed for
more than its recorded texts can hold.
"""

import string
from typing import NamedTuple

from otel_agent.analysis.profile.prompts import FRAMING_TOKENS

_PROSE = (string.ascii_lowercase + " ").encode()
_NOT_ASCII = bytes(range(128, 256))
_PROSE_BYTES_PER_TOKEN = 5.5
_OTHER_BYTES_PER_TOKEN = 1.8  # digits, capitals and punctuation
_DENSEST_PROSE_BYTES_PER_TOKEN = 2.5
_MAX_FRAMING_TOKENS = 48  # around a message, as for the id and the name in a tool call


class Estimate(NamedTuple):
    """Holds the likely tokens of some text, and the most that any tokenizer would make of it."""

    likely: float = 0
    most: float = 0

    @staticmethod
    def of(text: str) -> "Estimate":
        encoded = text.encode(errors="replace")
        not_prose = encoded.translate(None, _PROSE)
        prose_bytes = len(encoded) - len(not_prose)
        other_bytes = len(not_prose.translate(None, _NOT_ASCII))
        # Other scripts usually take about as many bytes for a token as English does.
        usual_bytes = len(encoded) - other_bytes
        likely = usual_bytes / _PROSE_BYTES_PER_TOKEN + other_bytes / _OTHER_BYTES_PER_TOKEN
        most = prose_bytes / _DENSEST_PROSE_BYTES_PER_TOKEN + len(not_prose)
        return Estimate(likely + FRAMING_TOKENS, most + _MAX_FRAMING_TOKENS)

    @staticmethod
    def sum(estimates: "list[Estimate]") -> "Estimate":
        return Estimate(
            likely=sum(estimate.likely for estimate in estimates),
            most=sum(estimate.most for estimate in estimates),
        )

    @property
    def least(self) -> float:
        """The tokens under which only an unusual text stays, such as a row of dashes."""
        return self.likely / 3
