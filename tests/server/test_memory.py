"""Input that is within the limit on its size, and would still exhaust a server's memory."""

import gzip
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from starlette.exceptions import HTTPException

from otel_agent.web.inputs import BodyAllowance
from support.memory import JSON, MIB, PROTOBUF, call, export, field, json_export, span, under_500_mb
from support.processes import eventually
from support.replies import Reply

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


def test_the_receiver(default_store):
    def post(body, form=PROTOBUF):
        headers = {"content-type": form, "content-encoding": "gzip"}
        return client.post("/v1/traces", content=gzip.compress(body, 1), headers=headers)

    with under_500_mb("serve") as client:
        refused = [
            post(export(field(2, b"") * 30 * MIB)),
            post(field(1, b"") * 30 * MIB),
            post(export(b"".join(span(n + 100, field(11, b"") * 190_000) for n in range(150)))),
            post(json_export(b"{}," * 20 * MIB + b"{}"), JSON),
            post(json_export(b"0," * 3_900_000 + b"0"), JSON),
        ]
        assert [one.status_code for one in refused] == [413] * 5
        assert b"over the limit of 50,000 spans" in refused[0].content

        too_heavy = [
            span(1, field(9, b"") * 7 * MIB),
            call(2, b"[%s{}]" % (b"{}," * 5 * MIB)),
            call(3, b"x" * 20 * MIB),
        ]
        heavy = call(4, b"[%s{}]" % (b"{}," * 290_000))
        assert b"a span may have 16 MiB" in post(export(b"".join([*too_heavy, heavy]))).content
        assert (
            "partialSuccess"
            in post(json_export(b'{"events":[%s{}]}' % (b"{}," * 290_000)), JSON).json()
        )

        text = json.dumps(
            [{"role": "user", "parts": [{"type": "text", "content": "😀" + "x" * MIB}]}]
        ).encode()
        body = export(b"".join(call(10 + n, text) for n in range(60)))
        with ThreadPoolExecutor(30) as pool:

            def send(_):
                return client.post("/v1/traces", content=body, headers={"content-type": PROTOBUF})

            answers = {
                (one.status_code, one.headers.get("retry-after"))
                for one in pool.map(send, range(30))
            }

    assert answers == {(200, None), (503, "2")}
    assert len(default_store.calls()) == 61


def test_a_warning_of_the_proxy_comes_once(provider, capfd):
    for _ in range(3):
        provider.stream([b"data: {}\n\n", OSError()])
    with under_500_mb("proxy", "--upstream", provider.serve()) as client:
        for _ in range(3):
            with pytest.raises(httpx2.RemoteProtocolError):
                client.post(
                    "/v1/chat/completions", json={"model": "gpt-5", "messages": [], "stream": True}
                )

    (line,) = capfd.readouterr().err.splitlines()
    assert "broke off a response" in line


def test_the_proxy(provider, default_store):
    def post(messages, **headers):
        body = b'{"model":"gpt-5","messages":[%s]}' % messages
        return client.post(
            "/v1/chat/completions",
            content=gzip.compress(body, 1) if headers else body,
            headers=headers,
        )

    provider.model = lambda _: provider.requests.clear() or Reply()
    large, packed = (
        b'{"role":"user","content":"%s"}' % (b"x" * 60 * MIB),
        {"content-encoding": "gzip"},
    )
    with (
        under_500_mb("proxy", "--upstream", provider.serve()) as client,
        ThreadPoolExecutor(15) as pool,
    ):
        assert post(b"{}," * 20 * MIB + b"{}", **packed).status_code == 413
        assert post(b"{}," * 490_000 + b"{}").status_code == 413
        assert post(b"{}," * 99_000 + b"{}").status_code == 200
        # That body keeps its room until it is stored, which on a slow machine outlasts the burst.
        eventually(
            lambda: default_store.query("SELECT 1 FROM llm_calls WHERE outcome = 'completed'")
        )
        answers = list(pool.map(lambda n: post(large, **(packed if n % 2 else {})), range(30)))

    assert {(one.status_code, one.headers.get("retry-after")) for one in answers} == {
        (200, None),
        (503, "2"),
    }
    assert len(default_store.calls()) == 1 + sum(one.status_code == 200 for one in answers)


def test_two_requests_do_not_refuse_each_other():
    room = BodyAllowance(100)
    with room.for_a_request() as first, room.for_a_request() as second:
        first(50)
        second(50)
        with pytest.raises(HTTPException, match="Try again"):
            first(60)

        second(100)  # while the first still sends its refusal

        with pytest.raises(HTTPException, match="Try again"):
            first(1)
