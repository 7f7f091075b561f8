"""JSON that is cut, mended or redacted as bytes must come out as if it had been decoded."""

import json
import random

import pytest

from otel_agent.base import json_text
from otel_agent.base.redaction import Redactor, pieces
from otel_agent.protocols import excerpts, lenient_json

CHARACTERS = ["a", " ", "é", "😀", "\\", '"', "\n", "u", ",", "語"]
SECRETS = [
    "sk-ant-api03-" + "a1B2" * 10,
    "Authorization: Bearer 0123456789abcdef0123",
    "-----BEGIN PRIVATE KEY-----\n" + "MIIEvQIBADANBg\n" * 200 + "-----END PRIVATE KEY-----",
]


@pytest.mark.parametrize("escaped", [False, True])
def test_an_excerpt_says_how_many_characters_it_lacks(escaped):
    text = "".join(random.Random(0).choices(CHARACTERS, k=2000))
    document = json.dumps({"id": "call_1", "text": text}, ensure_ascii=escaped).encode()

    for max_bytes in range(500, 600):
        excerpt = json.loads(excerpts.shortened(document, max_bytes))
        kept, _, note = excerpt["text"].partition("[cut: ")
        assert excerpt["id"] == "call_1"
        assert text.startswith(kept)
        assert note == f"{2000 - len(kept)} more characters]"


@pytest.mark.parametrize("escaped", [False, True])
@pytest.mark.parametrize("secret", SECRETS, ids=["key", "header", "private key"])
def test_a_secret_is_found_where_a_large_body_would_be_cut(secret, escaped):
    first_cut = pieces.PIECE_BYTES + pieces._MARGIN_BYTES
    for offset in (5, 30, len(secret)):
        text = "x" * (first_cut - offset) + f" {secret} 😀" + "y" * 100_000
        redacted = Redactor().body(json.dumps([text], ensure_ascii=escaped).encode())
        assert json.loads(redacted) == [Redactor().text(text)]


def test_a_large_body_without_secrets_keeps_every_byte():
    text = "".join(random.Random(0).choices(CHARACTERS, k=100_000))
    body = json.dumps([text] * 8).encode() + json.dumps([text] * 8, ensure_ascii=False).encode()

    assert Redactor().body(body) == body


def test_what_only_python_accepts_is_mended():
    given = b'\xef\xbb\xbf["NaN\t\xff", NaN, -Infinity, "\\ud83d \\ud83d\\ude00 \\\\ud83d \\ude00"]'

    assert lenient_json.decode(given) == ["NaN\t\ufffd", None, None, "? 😀 \\ud83d ?"]


def test_commas_in_a_text_are_no_values():
    assert json_text.count_values_up_to(json.dumps(["a,b" * 100, 1, 2]).encode(), 10) == 3
