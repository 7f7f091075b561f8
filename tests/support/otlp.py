"""OTLP in JSON, as a sender in another language writes it."""

import json

from support.processes import ROOT

START = 1_790_000_000_000_000_000
_SCALAR_FIELDS = {bool: "boolValue", int: "intValue", float: "doubleValue", str: "stringValue"}


def value(given):
    """Return a Python value as OTLP's AnyValue."""
    if type(given) is dict:
        return {"kvlistValue": {"values": pairs(given)}}
    if type(given) is list:
        return {"arrayValue": {"values": list(map(value, given))}}
    return {_SCALAR_FIELDS[type(given)]: given}


def pairs(attributes):
    return [{"key": key, "value": value(given)} for key, given in attributes.items()]


def span(number, attributes, parent=None, *, name="span", trace=1, until=None, **fields):
    """Return a span that starts at second `number`, and lasts half a second or `until` then."""
    return {
        "traceId": f"{trace:032x}",
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "name": name,
        "startTimeUnixNano": START + number * 10**9,
        "endTimeUnixNano": START + int((until or number + 0.5) * 10**9),
        "attributes": pairs(attributes),
        **fields,
    }


def record(second, attributes, body=None, **fields):
    """Return a log record."""
    if body:
        fields = {"body": value(body), **fields}
    return {
        "timeUnixNano": START + int(second * 10**9),
        "attributes": pairs(attributes),
        **fields,
    }


def post(site, export):
    path = "/v1/logs" if "resourceLogs" in export else "/v1/traces"
    response = site.post(
        path, content=json.dumps(export), headers={"content-type": "application/json"}
    )
    assert response.status_code == 200, response.text
    assert response.json() == {}


def send(site, *spans, scope="theirs"):
    post(site, {"resourceSpans": [{"scopeSpans": [{"scope": {"name": scope}, "spans": spans}]}]})


def log(site, *records, scope="theirs"):
    post(
        site, {"resourceLogs": [{"scopeLogs": [{"scope": {"name": scope}, "logRecords": records}]}]}
    )


def fixture(name):
    """Return the exports that a real sender made."""
    lines = (ROOT / "tests" / "receiver" / "sent" / f"{name}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def one_by_one(export):
    """Yield an export for each span or record of this one."""
    ((senders, resources),) = export.items()
    groups, items = (
        ("scopeSpans", "spans") if senders == "resourceSpans" else ("scopeLogs", "logRecords")
    )
    for resource in resources:
        for group in resource[groups]:
            yield from (
                {senders: [resource | {groups: [group | {items: [item]}]}]} for item in group[items]
            )
