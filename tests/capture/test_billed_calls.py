"""Billed calls that are no chat: images, speech, transcripts, vectors, decisions and batches."""

import io
import json
import random

import ollama
import pytest
import requests
from google import genai
from mistralai.client import Mistral

import otel_agent
from otel_agent import Limits, ReplayError, replay
from support import cli
from support.provider import HELLO, Raw
from support.replies import Reply

IMAGE_USAGE = {
    "input_tokens": 150,
    "input_tokens_details": {"text_tokens": 50, "image_tokens": 100},
    "output_tokens": 4160,
    "total_tokens": 4310,
}
AUDIO = ("talk.mp3", b"ID3\x00\xff sound")
OPENAI = "https://api.openai.com/v1"


def document(**fields):
    return Raw([json.dumps(fields).encode()])


def events(*payloads):
    chunks = [f"data: {json.dumps(payload)}\n\n".encode() for payload in payloads]
    return Raw(chunks, headers={"content-type": "text/event-stream"})


def audio(content):
    return Raw([content], headers={"content-type": "audio/mpeg"})


def gemini(provider):
    return genai.Client(api_key="mock", http_options={"httpx_client": provider.http()})


def mistral(provider):
    return Mistral(api_key="mock", client=provider.http())


def image(provider):
    provider.script.append(document(created=1, data=[{"b64_json": "AAAA"}], usage=IMAGE_USAGE))
    return provider.openai().images.generate(model="gpt-image-1", prompt="a lighthouse").data[0]


def edited_image(provider):
    provider.script.append(document(created=1, data=[{"b64_json": "BBBB"}], usage=IMAGE_USAGE))
    pictures = [io.BytesIO(b"\x89PNG one"), io.BytesIO(b"\x89PNG two")]
    return provider.openai().images.edit(model="gpt-image-1.5", image=pictures, prompt="at night")


def streamed_image(provider):
    provider.script.append(
        events(
            {"type": "image_generation.partial_image", "b64_json": "AA"},
            {"type": "image_generation.completed", "b64_json": "AAAA", "usage": IMAGE_USAGE},
        )
    )
    stream = provider.openai().images.generate(model="gpt-image-1", prompt="a tree", stream=True)
    return [event.b64_json for event in stream]


def image_without_usage(provider):
    provider.script.append(document(created=1, data=[{"url": "https://images.invalid/1"}]))
    return provider.openai().images.generate(model="dall-e-3", prompt="a cat").data[0].url


def speech(provider, model="tts-1", sound=b"\x00\x01 samples"):
    provider.script.append(audio(sound))
    return provider.openai().audio.speech.create(model=model, voice="ash", input="x" * 200).content


def speech_without_usage(provider):
    return speech(provider, "gpt-4o-mini-tts", b"d\xfe\x80 samples")


def transcript(provider):
    provider.script.append(document(text="Good day.", usage={"type": "duration", "seconds": 90}))
    return provider.openai().audio.transcriptions.create(model="whisper-1", file=AUDIO).text


def plain_transcript(provider):
    provider.script.append(Raw([b"is it raining?\n"], headers={"content-type": "text/plain"}))
    create = provider.openai().audio.transcriptions.create
    return create(model="whisper-1", file=AUDIO, response_format="text")


def streamed_transcript(provider):
    usage = {"input_tokens": 1000, "input_token_details": {"audio_tokens": 900}}
    provider.script.append(
        events(
            {"type": "transcript.text.delta", "delta": "Good day."},
            {
                "type": "transcript.text.done",
                "text": "Good day.",
                "usage": usage | {"output_tokens": 10},
            },
        )
    )
    create = provider.openai().audio.transcriptions.create
    return [event.type for event in create(model="gpt-4o-transcribe", file=AUDIO, stream=True)]


def decision(provider):
    answers = [{"type": "predicate", "name": "urgent", "probability": 0.9}]
    usage = {"input_tokens": 1000, "output_tokens": 0, "total_tokens": 1000}
    provider.script.append(document(model="gpt-5", answers=answers, usage=usage))
    questions = [{"type": "predicate", "name": "urgent", "instructions": "Is it urgent?"}]
    made = provider.openai().decisions.create(model="gpt-5", input="Fire!", questions=questions)
    return made.answers[0].probability


def moderation(provider):
    provider.script.append(document(id="m", model="omni-moderation-latest", results=[]))
    return provider.openai().moderations.create(model="omni-moderation-latest", input="hi").id


def batch(provider):
    provider.script.append(document(id="batch_1", status="validating"))
    create = provider.openai().batches.create
    return create(input_file_id="file_1", endpoint="/v1/responses", completion_window="24h").id


def video(provider):
    provider.script.append(document(id="video_1", model="sora-2", status="queued"))
    return provider.openai().videos.create(model="sora-2", prompt="a wave").id


def mistral_agent(provider):
    message = {"role": "assistant", "content": "Bonjour."}
    provider.script.append(
        document(
            id="a",
            object="chat.completion",
            created=1,
            model="codestral-latest",
            choices=[{"index": 0, "finish_reason": "stop", "message": message}],
            usage={"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100},
        )
    )
    return mistral(provider).agents.complete(agent_id="ag_1", messages=[HELLO]).id


def mistral_conversation(provider):
    output = {"type": "message.output", "content": "Bonjour.", "model": "codestral-latest"}
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
    provider.script.append(document(conversation_id="conv_1", outputs=[output], usage=usage))
    conversations = mistral(provider).beta.conversations
    return conversations.append(conversation_id="conv_1", inputs="Salut").outputs[0].content


def annotated_pages(provider):
    pages = [{"index": 0, "markdown": "# Invoice", "images": [], "dimensions": None}]
    usage = {"pages_processed": 10}
    provider.script.append(document(model="mistral-ocr-2512", pages=pages, usage_info=usage))
    read = mistral(provider).ocr.process(
        model="mistral-ocr-latest",
        document={"type": "document_url", "document_url": "https://files.invalid/a.pdf"},
        document_annotation_format={"type": "json_object"},
    )
    return read.pages[0].markdown


def gemini_embedding(provider):
    vectors = [{"values": [0.5]}]
    provider.script.append(document(embeddings=vectors, usageMetadata={"promptTokenCount": 1000}))
    with gemini(provider) as client:
        made = client.models.embed_content(model="gemini-embedding-001", contents="a text")
    return made.embeddings[0].values


def vertex_embedding(provider):
    prediction = {"embeddings": {"values": [0.5], "statistics": {"token_count": 500}}}
    provider.script.append(document(predictions=[prediction, prediction]))
    path = "/v1/projects/p/locations/us/publishers/google/models/gemini-embedding-001:predict"
    body = {"instances": [{"content": "one"}, {"content": "two"}]}
    return provider.http().post(f"https://us-aiplatform.googleapis.com{path}", json=body).json()


def bedrock_embedding(provider):
    provider.script.append(document(embedding=[0.5], inputTextTokenCount=1000))
    url = "https://bedrock-runtime.us-east-1.amazonaws.com/model/amazon.titan-embed-text-v1/invoke"
    return provider.http().post(url, json={"inputText": "a text"}).json()


def ollama_generation(provider):
    lines = [
        {"model": "llama3", "response": "Hel", "done": False},
        {
            "model": "llama3",
            "response": "lo",
            "done": True,
            "prompt_eval_count": 9,
            "eval_count": 2,
        },
    ]
    provider.script.append(Raw([json.dumps(line).encode() + b"\n" for line in lines]))
    stream = ollama.Client(host=provider.serve()).generate("llama3", "Say hello", stream=True)
    return "".join(part.response for part in stream)


# For each way: its operation, the message and the answer of its chat, and its cost
CALLS = {
    image: ("generate_image", "a lighthouse", None, 0.16765),
    edited_image: ("generate_image", "at night", None, 0.13417),
    streamed_image: ("generate_image", "a tree", None, 0.16765),
    image_without_usage: ("generate_image", "a cat", None, None),
    speech: ("generate_speech", "x" * 200, None, 0.003),
    speech_without_usage: ("generate_speech", "x" * 200, None, None),
    transcript: ("transcribe", "talk.mp3", "Good day.", 0.009),
    plain_transcript: ("transcribe", "talk.mp3", "is it raining?\n", None),
    streamed_transcript: ("transcribe", "talk.mp3", "Good day.", 0.00575),
    decision: (
        "decide",
        "Fire!",
        '[{"type":"predicate","name":"urgent","probability":0.9}]',
        0.00125,
    ),
    moderation: ("classify", "hi", None, 0),
    batch: ("batch", "file_1", None, None),
    video: ("generate_video", "a wave", None, None),
    mistral_agent: ("chat", "hello", "Bonjour.", 0.00039),
    mistral_conversation: ("chat", "Salut", "Bonjour.", 0.00039),
    annotated_pages: ("ocr", None, "# Invoice", 0.03),
    gemini_embedding: ("embeddings", "a text", None, 0.00015),
    vertex_embedding: ("embeddings", "one\ntwo", None, 0.00015),
    bedrock_embedding: ("embeddings", "a text", None, 0.0001),
    ollama_generation: ("text_completion", "Say hello", "Hello", None),
}


@pytest.mark.parametrize("make_call", CALLS)
def test_a_billed_call_has_a_row_and_can_be_replayed(provider, store, make_call):
    operation, message, answer, cost = CALLS[make_call]

    with otel_agent.session("recorded"):
        result = make_call(provider)

    call = store.only_call()
    chat = store.only_chat()
    assert call.operation == operation
    assert call.outcome == "completed"
    assert call.estimated_cost_usd == pytest.approx(cost)
    assert call.unpriced == (cost is None)
    assert (chat.user_message, chat.assistant_message) == (message, answer)

    with replay("recorded"):
        assert make_call(provider) == result
    assert len(provider.requests) == 1


def test_every_command_reads_such_calls(provider, store):
    with otel_agent.session("mixed"), otel_agent.chat("studio"):
        provider.reply("Here you are.")
        provider.ask("Make me a film.")
        for make_call in (image, speech, transcript, image_without_usage, annotated_pages):
            make_call(provider)

    chat = store.only_chat()
    assert (chat.user_message, chat.assistant_message) == ("Make me a film.", "Here you are.")
    assert chat.model.startswith("gpt-5")
    assert chat.unpriced_calls == 1
    profile = cli.data("profile", "mixed")
    assert profile["cost_usd"] == pytest.approx(chat.estimated_cost_usd)
    assert sum(source["cost_usd"] or 0 for source in profile["sources"]) == pytest.approx(
        chat.estimated_cost_usd
    )
    assert cli.kinds("mixed") == ["unknown_cost"]


def test_any_audio_comes_back_from_a_replay_as_it_was(provider, store):
    sounds = [bytes([first]) + random.Random(first).randbytes(20_000) for first in b'\0{[d:\xff "']
    with otel_agent.session("recorded"):
        assert [speech(provider, sound=sound) for sound in sounds] == sounds

    assert {call.outcome for call in store.calls()} == {"completed"}
    with replay("recorded"):
        assert [speech(provider) for _ in sounds] == sounds


def test_a_replay_tells_uploads_apart_by_their_content(provider, store):
    with otel_agent.session("recorded"):
        transcript(provider)

    create = provider.openai().audio.transcriptions.create
    with replay("recorded"), pytest.raises(ReplayError, match="file"):
        create(model="whisper-1", file=("talk.mp3", b"ID3\x00\xff other"))


def test_an_upload_that_can_be_read_only_once_reaches_the_provider_whole(provider, store):
    pieces = [b"", b"the sound"]

    class Pipe(io.RawIOBase):
        def read(self, size=-1):
            return pieces.pop()

    provider.script.append(document(text="ok", usage={"type": "duration", "seconds": 10}))
    files = {"file": ("talk.mp3", Pipe())}
    provider.http().post(f"{OPENAI}/audio/transcriptions", data={"model": "whisper-1"}, files=files)

    assert b"the sound" in provider.requests[0].body
    assert store.only_call().estimated_cost_usd == pytest.approx(0.001)


def test_an_upload_that_we_cannot_read_is_never_taken_for_another(provider, store):
    def transcribe(sound):
        class Pipe(io.RawIOBase):
            read = io.BytesIO(sound).read

        files = {"file": ("talk.mp3", Pipe())}
        url = f"{OPENAI}/audio/transcriptions"
        return provider.http().post(url, data={"model": "whisper-1"}, files=files)

    provider.script.append(document(text="Ann's words"))
    with otel_agent.session("recorded"):
        transcribe(b"of Ann")

    with otel_agent.replay("recorded"), pytest.raises(otel_agent.ReplayError, match="differs"):
        transcribe(b"of Bob")


def test_an_upload_through_requests(provider, store):
    provider.script.append(document(text="ok"))
    url = f"{provider.serve()}/v1/audio/transcriptions"

    requests.post(url, data={"model": "whisper-1"}, files={"file": AUDIO})

    assert store.only_call().request_model == "whisper-1"
    assert store.only_chat().assistant_message == "ok"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/decisions", {"input": "approve", "loan": 7}),
        ("/shop/rerank", {"query": "shoes"}),
        ("/crm/interactions", {"input": "a phone call"}),
        ("/v2/chat", {"messages": ["hi"]}),
        ("/bakery/batches", {"batch": 3}),
        ("/v1/batches", {"requests": [{"order": 7}]}),
        ("/v1/conversations", {"metadata": {}}),
        ("/ci/runs", {"assistant_id": 1}),
        ("/v1/videos", {"title": "Holiday"}),
        ("/functions/resize/invoke", {"width": 3}),
    ],
)
def test_another_service_with_such_a_path_is_no_model(provider, store, path, body):
    provider.script.append(document())
    provider.http().post(f"https://service.invalid{path}", json=body)
    provider.ask()

    assert store.only_call().operation == "chat"


def test_a_refused_call_is_free(provider, store):
    provider.fail(400, "the prompt was refused")
    body = {"model": "dall-e-3", "prompt": "x"}

    provider.http().post(f"{OPENAI}/images/generations", json=body)

    call = store.only_call()
    assert (call.outcome, call.unpriced) == ("error", 0)


def test_images_count_against_a_cost_limit(provider, store):
    with pytest.raises(otel_agent.LimitExceeded), otel_agent.chat(limits=Limits(max_cost_usd=0.2)):
        for _ in range(5):
            image(provider)

    assert len(provider.requests) == 2


def test_a_call_that_counts_nothing_cannot_pass_a_cost_limit(provider, store):
    with (
        pytest.raises(otel_agent.LimitExceeded) as stopped,
        otel_agent.chat(limits=Limits(max_cost_usd=5)),
    ):
        for _ in range(5):
            image_without_usage(provider)

    assert len(provider.requests) == 1
    assert '[prices."dall-e-3"]\nper_call = ' in str(stopped.value)


def test_a_price_for_each_call(provider, default_store, tmp_path):
    (tmp_path / "otel-agent.toml").write_text('[prices."dall-e-3"]\nper_call = 0.04')
    otel_agent.init()

    with pytest.raises(otel_agent.LimitExceeded), otel_agent.chat(limits=Limits(max_cost_usd=0.1)):
        for _ in range(5):
            image_without_usage(provider)

    assert [call.estimated_cost_usd for call in default_store.calls()] == [0.04] * 3


INTERACTION_USAGE = {
    "total_input_tokens": 1000,
    "total_cached_tokens": 400,
    "total_output_tokens": 60,
    "total_thought_tokens": 40,
}
MODEL = "gemini-3-flash-preview"


def test_an_agent_on_geminis_interactions(provider, store):
    asked = {"type": "function_call", "id": "c1", "name": "weather", "arguments": {"city": "Oslo"}}
    envelope = {"model": MODEL, "usage": INTERACTION_USAGE}
    provider.script.append(document(id="i1", status="requires_action", steps=[asked], **envelope))
    provider.script.append(
        events(
            {
                "event_type": "interaction.created",
                "interaction": {"id": "i2", "status": "in_progress"},
            },
            {"event_type": "step.start", "index": 0, "step": {"type": "model_output"}},
            {"event_type": "step.delta", "index": 0, "delta": {"type": "text", "text": "It is "}},
            {"event_type": "step.delta", "index": 0, "delta": {"type": "text", "text": "wet."}},
            {
                "event_type": "interaction.completed",
                "interaction": {"id": "i2", "status": "completed", **envelope},
            },
        )
    )

    with gemini(provider) as client:
        first = client.interactions.create(
            model=MODEL, input="Rain?", system_instruction="Be brief."
        )
        result = {"type": "function_result", "call_id": "c1", "name": "weather", "result": "wet"}
        stream = client.interactions.create(
            model=MODEL, input=[result], previous_interaction_id=first.id, stream=True
        )
        assert len(list(stream)) == 5

    chat = store.only_chat()
    assert (chat.system_message, chat.user_message) == ("Be brief.", "Rain?")
    assert chat.assistant_message == "It is wet."
    assert (chat.input_tokens, chat.cache_read_tokens, chat.output_tokens) == (1200, 800, 200)
    # 600 tokens at $0.50, 400 at $0.05 and 100 at $3 a million, twice
    assert chat.estimated_cost_usd == pytest.approx(0.00124)
    tool = store.only_tool()
    assert (tool.tool_name, tool.args_json, tool.result_json) == (
        "weather",
        '{"city":"Oslo"}',
        '"wet"',
    )


@pytest.mark.parametrize(
    ("headers", "cost"),
    [
        ({"cf-aig-cache-status": "HIT"}, 0),
        ({"Helicone-Cache": "HIT"}, 0),
        ({"x-portkey-cache-status": "SEMANTIC HIT"}, 0),
        ({"x-litellm-cache-key": "3f2a"}, 0),
        ({"cf-aig-cache-status": "MISS", "cf-cache-status": "DYNAMIC"}, 0.00225),
        ({"x-prompt-cache": "hit"}, 0.00225),
    ],
)
def test_an_answer_from_a_gateways_cache_is_free(provider, store, headers, cost):
    body = json.dumps({"model": "gpt-5", "messages": [HELLO]})
    provider.script.append(Reply(input=1000, output=100))
    answer = provider.answer("/chat/completions", {}, body)
    provider.script.append(Raw(answer.chunks, headers=answer.headers | headers))

    provider.ask()

    assert store.only_call().estimated_cost_usd == pytest.approx(cost)
    assert cli.data("profile")["cost_usd"] == pytest.approx(cost)
