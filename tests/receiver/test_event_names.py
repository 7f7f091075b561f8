"""A log record's event name is read with every opentelemetry-proto, also one that does not know the field."""

import json

import pytest
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord

from otel_agent.receiver.otlp.messages import JSON, PROTOBUF, Export


def field(number, content):
    """Encode a short protobuf field of text or of a message."""
    return bytes([number << 3 | 2, len(content)]) + content


def names(form, body):
    return [record.name for batch in Export(form, "logs").batches(body) for record in batch]


def test_in_protobuf():
    unnamed = LogRecord(time_unix_nano=1).SerializeToString()
    named = unnamed + field(12, b"gen_ai.choice")
    body = field(1, field(2, field(2, named) + field(2, unnamed)))

    assert names(PROTOBUF, body) == ["gen_ai.choice", ""]


@pytest.mark.parametrize("key", ["eventName", "event_name"])
def test_in_json(key):
    records = [{key: "gen_ai.choice"}, {key: None}, {"timeUnixNano": "1"}]
    body = json.dumps({"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}).encode()

    assert names(JSON, body) == ["gen_ai.choice", "", ""]


def test_a_name_that_is_no_text_is_refused():
    body = b'{"resourceLogs": [{"scopeLogs": [{"logRecords": [{"eventName": 7}]}]}]}'

    with pytest.raises(ValueError, match="eventName"):
        names(JSON, body)
