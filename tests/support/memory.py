"""A server whose peak memory is checked, and OTLP exports that are built directly as bytes."""

import contextlib
import re
from pathlib import Path

import httpx2

from support.processes import BIN, until_ctrl_c

MIB = 1 << 20
PROTOBUF = "application/x-protobuf"
JSON = "application/json"
_LENGTH_DELIMITED = 2  # protobuf's wire type for bytes, strings and messages


@contextlib.contextmanager
def under_500_mb(*arguments):
    """Run a server and yield a client of it. Then check the most memory that it has used."""
    with until_ctrl_c(BIN / "otel-agent", *arguments, "--port", "0") as process:
        url = re.search(r"http://\S+", process.stdout.readline())[0].removesuffix("/evals")
        with httpx2.Client(base_url=url, timeout=200) as client:
            yield client
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak_kb = int(re.search(r"VmHWM:\s*(\d+)", status)[1])
    print(f"peak: {peak_kb * 1024 // 10**6} MB")
    assert peak_kb * 1024 < 500_000_000


def _varint(number):
    """Encode a number in groups of seven bits, the lowest first."""
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def field(number, content):
    """Encode one field of a protobuf message."""
    return bytes([number << 3 | _LENGTH_DELIMITED]) + _varint(len(content)) + content


def export(spans):
    """Wrap encoded spans in one scope and one resource."""
    scope_spans = field(2, spans)
    return field(1, scope_spans)


def span(number, rest=b""):
    """Encode a span whose ids are `number`, with `rest` as its other fields."""
    trace_id = field(1, number.to_bytes(16))
    span_id = field(2, number.to_bytes(8))
    name = field(5, b"span")
    return field(2, trace_id + span_id + name + rest)


def attribute(key, text):
    """Encode an attribute of a span."""
    string_value = field(1, text)
    return field(9, field(1, key) + field(2, string_value))


def json_export(spans):
    return b'{"resourceSpans":[{"scopeSpans":[{"spans":[%s]}]}]}' % spans


def call(number, messages):
    """Encode the span of a model call that sent these messages."""
    return span(
        number,
        attribute(b"gen_ai.operation.name", b"chat")
        + attribute(b"gen_ai.input.messages", messages),
    )
