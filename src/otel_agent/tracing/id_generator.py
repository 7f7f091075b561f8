"""Ids for traces and spans."""

import random


class IdGenerator:
    """Draws ids from a random generator of its own. It has the interface of the SDK's class.

    The SDK draws from the `random` module, but a program may seed that and count on its sequence.
    """

    def __init__(self) -> None:
        self.random = random.Random()

    def generate_span_id(self) -> int:
        return self.random.getrandbits(64) or 1  # 0 is the invalid id

    def generate_trace_id(self) -> int:
        return self.random.getrandbits(128) or 1

    def is_trace_id_random(self) -> bool:
        return False
