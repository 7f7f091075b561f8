"""Real traffic of every protocol, which is under other licences and lives beside the checkout."""

import base64
import json

import pytest

import otel_agent
from support import cli
from support.processes import shared
from support.provider import Raw


@pytest.mark.parametrize(
    "protocol",
    ["openai-chat", "openai-responses", "anthropic-messages", "gemini", "bedrock-converse"],
)
def test_the_profile_of_each_cassette_adds_up(provider, store, protocol):
    sessions = set()
    for line in shared(f"recordings/{protocol}.jsonl").read_bytes().splitlines():
        recording = json.loads(line)
        response = recording["response"]
        body = response["body"].encode()
        if response.get("base64"):
            body = base64.b64decode(body)
        headers = {"content-type": response["content_type"]}
        provider.script.append(Raw([body], response["status"], headers))
        session = recording["id"].rpartition("-")[0]
        sessions.add(session)
        with otel_agent.session(session):
            provider.http().post(recording["request"]["url"], json=recording["request"]["body"])

    for session in sessions:
        found = cli.data("profile", session, "--what-if", "cache=on,cap-results=5,keep-results=1")
        costs = [source["cost_usd"] or 0 for source in found["sources"]]
        tokens = sum(source["tokens"] for source in found["sources"])
        assert sum(costs) == pytest.approx(found["cost_usd"] or 0, abs=1e-11), session
        assert min(costs, default=0) >= 0, session
        assert tokens == (cli.data("info", session)["total_tokens"] or 0), session
