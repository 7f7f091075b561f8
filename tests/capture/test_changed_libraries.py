"""A library's next version may give a hooked function a new argument, or drop the function."""

import asyncio
import importlib
import inspect

import httpx2
import pytest

import otel_agent
from otel_agent import Limits
from otel_agent.base import patching
from support.processes import CALL, run_python
from support.provider import HELLO, WITH_USAGE

BODY = {"model": "gpt-5", "messages": [HELLO]}


@pytest.mark.parametrize(
    "package", ["httpx2", "httpx", "aiohttp", "requests", "botocore", "threading", "socket", "http"]
)
def test_every_hook_passes_on_what_it_is_given(store, package):
    targets = patching.wanted(package)
    assert targets
    for module, target, _ in targets:
        importlib.import_module(module)
        wrap, _ = patching._wanted[module][target]
        kinds = [one.kind for one in inspect.signature(wrap(print)).parameters.values()]
        assert kinds[-2:] == [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD], (
            target
        )


@pytest.mark.parametrize("is_async", [False, True])
def test_httpx_with_a_new_keyword(provider, default_store, monkeypatch, is_async):
    client, seen = httpx2.AsyncClient if is_async else httpx2.Client, []
    single = client._send_single_request
    monkeypatch.setattr(
        client,
        "_send_single_request",
        lambda self, request, *, hint: seen.append(hint) or single(self, request),
    )
    monkeypatch.setattr(
        client,
        "_send_handling_redirects",
        lambda self, request, **_: self._send_single_request(request=request, hint=7),
    )
    monkeypatch.setenv(
        "OTEL_AGENT_STREAM_USAGE", "1"
    )  # so that we send a request of our own making
    otel_agent.init()

    url, body = "https://api.openai.com/v1/chat/completions", BODY | {"stream": True}
    asyncio.run(provider.async_http().post(url, json=body)) if is_async else provider.http().post(
        url, json=body
    )

    assert seen == [7]
    assert default_store.only_chat().total_tokens == 120
    assert next(iter(WITH_USAGE["stream_options"])).encode() in provider.requests[0].body
    otel_agent.shutdown()


@pytest.fixture
def without_a_target(monkeypatch):
    monkeypatch.delattr(httpx2.AsyncClient, "_send_single_request")


def test_without_a_target_recording_warns_and_goes_on(
    without_a_target, provider, default_store, caplog
):
    otel_agent.init(limits=Limits(max_llm_calls=5, warn_only=True))
    provider.ask()

    assert "this version has no AsyncClient._send_single_request" in caplog.text
    assert default_store.only_chat().total_tokens == 120


@pytest.mark.parametrize(
    "start",
    [
        lambda limits: otel_agent.init(limits=limits),
        lambda limits: otel_agent.init() or otel_agent.chat(limits=limits).__enter__(),
        lambda limits: otel_agent.init() or otel_agent.session("one", limits).__enter__(),
        lambda limits: (
            otel_agent.init() or otel_agent.traced_chat(limits=limits)(pytest.fail)("it ran")
        ),
    ],
)
def test_without_a_target_a_limit_refuses_to_start(without_a_target, start):
    with pytest.raises(
        RuntimeError, match="limits cannot be enforced: this version of httpx2 has no"
    ):
        start(Limits(max_llm_calls=5))


def test_without_a_target_a_replay_refuses_to_start(provider, default_store, request):
    otel_agent.init(session="first")
    provider.ask()
    otel_agent.shutdown()
    request.getfixturevalue("without_a_target")

    with pytest.raises(otel_agent.ReplayError, match="cannot start"), otel_agent.replay("first"):
        pytest.fail("it ran")


@pytest.mark.parametrize(
    "variable", ["OTEL_AGENT_MAX_COST_USD", "OTEL_AGENT_MAX_SESSION_COST_USD", "OTEL_AGENT_REPLAY"]
)
def test_a_client_that_is_imported_later_is_refused_every_time(tmp_path, variable):
    (tmp_path / "httpx.py").write_text("class Client: ...\nclass AsyncClient: ...")
    program = """
        for _ in range(2):
            try:
                import httpx
            except Exception as error:
                print(error)
    """
    done = run_python(CALL, program, OTEL_AGENT_ENABLED="1", **{variable: "1"})

    assert done.stdout.count("so its calls would go through") == 2
