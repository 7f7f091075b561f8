"""Images and documents, as real SDKs send them."""

import base64
import hashlib
from importlib import resources

import boto3
import ollama
import pytest
from google import genai
from google.genai import types

from support import cli

PNG, PDF = (
    resources.files("otel_agent.demo").joinpath("parcel.png").read_bytes(),
    b"%PDF-1.4 " + hashlib.sha512().digest() * 9,
)
PNG64, PDF64 = (base64.b64encode(data).decode() for data in (PNG, PDF))
IMAGE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG64}"}}


def user(*content):
    return [{"role": "user", "content": list(content)}]


def chat_completions(provider):
    provider.ask(
        *user(
            IMAGE,
            {
                "type": "file",
                "file": {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{PDF64}"},
            },
        )
    )


def responses(provider):
    file = {"type": "input_file", "filename": "a.pdf", "file_data": PDF64}
    provider.openai().responses.create(
        model="gpt-5",
        input=user({"type": "input_image", "image_url": IMAGE["image_url"]["url"]}, file),
    )


def block(kind, media_type, data):
    return {"type": kind, "source": {"type": "base64", "media_type": media_type, "data": data}}


def anthropic(provider):
    result = {
        "type": "tool_result",
        "tool_use_id": "t",
        "content": [block("image", "image/png", PNG64)],
    }
    messages = user(
        result, block("document", "application/pdf", PDF64), {"type": "text", "text": "Look"}
    )
    provider.anthropic().messages.create(model="claude-haiku-4-5", max_tokens=9, messages=messages)


def gemini(provider):
    parts = [
        types.Part.from_bytes(data=PNG, mime_type="image/png"),
        types.Part.from_bytes(data=PDF, mime_type="application/pdf"),
    ]
    with genai.Client(api_key="mock", http_options={"base_url": provider.serve()}) as client:
        client.models.generate_content(model="gemini-2.5-flash", contents=parts)


def bedrock(provider):
    keys = {"aws_access_key_id": "mock", "aws_secret_access_key": "mock"}
    client = boto3.client("bedrock-runtime", "us-east-1", endpoint_url=provider.serve(), **keys)
    document = {"document": {"format": "pdf", "name": "a", "source": {"bytes": PDF}}}
    client.converse(
        modelId="amazon.nova-lite-v1:0",
        messages=user({"image": {"format": "png", "source": {"bytes": PNG}}}, document),
    )


def attachments(site):
    detail = site.data("/chats/1", step="call-1", view="context")["detail"]
    return [one for message in detail["messages"] for one in message["attachments"]]


def fetched(site, one):
    return site.get(f"/evals/chats/1/call-1/attachments/{one['id']}")


@pytest.mark.parametrize("send", [chat_completions, responses, anthropic, gemini, bedrock])
def test_each_shows_its_type_and_size_and_comes_back_whole(provider, store, site, send):
    send(provider)

    image, document = found = attachments(site)

    assert [(one["media_type"], one["bytes"]) for one in found] == [
        ("image/png", len(PNG)),
        ("application/pdf", len(PDF)),
    ]
    assert fetched(site, image).content == PNG
    assert fetched(site, document).content == PDF


def test_ollama_names_no_type(provider, store, site):
    ollama.Client(provider.serve()).chat(
        "llava", [{"role": "user", "content": "Look", "images": [PNG]}]
    )

    assert [(one["media_type"], one["bytes"]) for one in attachments(site)] == [
        ("image/png", len(PNG))
    ]


def test_what_could_run_is_a_download_and_a_link_is_never_fetched(provider, store, site):
    svg = base64.b64encode(b"<svg onload='alert(1)'/>").decode()
    urls = (
        f"data:image/svg+xml;base64,{svg}",
        "https://pictures.invalid/cat.jpg?size=2",
        "data:image/png;base64,broken!",
    )
    provider.ask(*user(*({"type": "image_url", "image_url": {"url": url}} for url in urls)))

    script, linked, broken = attachments(site)

    headers = fetched(site, script).headers
    assert headers["content-type"] == "application/octet-stream"
    assert headers["content-disposition"][:10] == "attachment"
    assert linked["media_type"] == "image/jpeg"
    assert linked["bytes"] is None
    assert broken["bytes"] is None
    assert "The attached image" not in site.get("/evals/chats/1?step=call-1").text


def test_two_calls_with_the_same_words_keep_their_own_images(provider, store, site):
    provider.ask(*user({"type": "text", "text": "Look"}))
    provider.ask(*user({"type": "text", "text": "Look"}, IMAGE))

    assert attachments(site) == []
    assert len(cli.data("context", "--call", 2)["messages"][0]["attachments"]) == 1
    assert f"[image/png, {len(PNG)} bytes] Look" in cli.text("context", "--call", 2)
