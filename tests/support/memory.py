"""A server whose peak memory is checked, and OTLP exports that are built without a parser's overhead."""

import contextlib
import re
from pathlib import Path

import httpx2

from support.processes import BIN, until_ctrl_c

MIB = 1 << 20
PROTOBUF, JSON = "application/x-protobuf", "application/json"


@contextlib.contextmanager
def under_500_mb(*arguments):
    with until_ctrl_c(BIN / "otel-agent", *arguments, "--port", "0") as process:
        url = re.search(r"http://\S+", process.stdout.readline())[0].removesuffix("/evals")
        with httpx2.Client(base_url=url, timeout=200) as client:
            yield client
        peak_kb = int(
            re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
        )
    print(f"peak: {peak_kb * 1024 // 10**6} MB")
    assert peak_kb * 1024 < 500_000_000


def field(number, content):
    size, prefix = len(content), [number << 3 | 2]
    while size > 127:
        size, prefix = size >> 7, [*prefix, size & 127 | 128]
    return bytes([*prefix, size]) + content


def export(spans):
    return field(1, field(2, spans))


def span(number, rest=b""):
    return field(
        2, field(1, number.to_bytes(16)) + field(2, number.to_bytes(8)) + field(5, b"span") + rest
    )


def attribute(key, text):
    return field(9, field(1, key) + field(2, field(1, text)))


def json_export(spans):
    return b'{"resourceSpans":[{"scopeSpans":[{"spans":[%s]}]}]}' % spans


def call(number, messages):
    return span(
        number,
        attribute(b"gen_ai.operation.name", b"chat")
        + attribute(b"gen_ai.input.messages", messages),
    )
