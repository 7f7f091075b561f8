"""The billed paths that `Endpoint` reads.

A name is stored with each call, so it never changes. The first row whose path and fields fit a
request reads it.
"""

from otel_agent.protocols.endpoints.endpoint import Endpoint

_BEDROCK = r"/model/.*{}.*/invoke(-with-response-stream)?$"

ENDPOINTS = (
    # Vectors and ranking
    Endpoint(
        name="openai-embeddings",
        operation="embeddings",
        endings=("/embeddings", "/multimodalembeddings", "/contextualizedembeddings"),
        inputs=("input", "inputs", "prompt"),
    ),
    Endpoint(
        name="embed",  # Cohere and Ollama
        operation="embeddings",
        endings=("/embed",),
        inputs=("texts", "inputs", "input", "images"),
    ),
    Endpoint(
        name="gemini-embeddings",
        operation="embeddings",
        endings=(":embedContent", ":batchEmbedContents"),
        inputs=("requests", "content"),
    ),
    Endpoint(
        name="cloud-embeddings",
        operation="embeddings",
        endings=(":predict", "/invoke"),
        pattern=r"/publishers/.*embed.*:predict$|" + _BEDROCK.format("embed"),
        inputs=("instances", "inputText", "texts", "inputs", "inputImage"),
    ),
    Endpoint(name="rerank", operation="rerank", endings=("/rerank",), inputs=("query",)),
    # Images, video, audio and documents
    Endpoint(
        name="openai-images",
        operation="generate_image",
        endings=("/images/generations", "/images/edits", "/images/variations"),
        inputs=("prompt", "image"),
        needs_model=False,
    ),
    Endpoint(
        name="imagen",
        operation="generate_image",
        endings=(":predict",),
        pattern=r"/models/imagen",
        inputs=("instances",),
    ),
    Endpoint(
        name="openai-videos",
        operation="generate_video",
        endings=("/v1/videos", "/videos/generations", "/videos/edits", "/videos/extensions"),
        inputs=("prompt",),
        needs_model=False,
    ),
    Endpoint(
        name="openai-video-remix",
        operation="generate_video",
        endings=("/remix",),
        pattern=r"/videos/[^/]+/remix$",
        inputs=("prompt",),
        needs_model=False,
    ),
    Endpoint(
        name="veo",
        operation="generate_video",
        endings=(":predictLongRunning",),
        inputs=("instances",),
    ),
    Endpoint(
        name="speech",
        operation="generate_speech",
        endings=("/audio/speech",),
        inputs=("input",),
        needs_model=False,
    ),
    Endpoint(
        name="transcription",
        operation="transcribe",
        endings=("/audio/transcriptions", "/audio/translations"),
        inputs=("file", "file_url", "file_id", "url"),
        answers=("text",),
    ),
    Endpoint(
        name="ocr",
        operation="ocr",
        endings=("/ocr", "/v2/parse"),
        inputs=("document",),
        answers=("pages.markdown",),
    ),
    # Judgements
    Endpoint(
        name="decisions",
        operation="decide",
        endings=("/decisions",),
        inputs=("input",),
        answers=("answers",),
    ),
    Endpoint(
        name="classify",
        operation="classify",
        endings=("/moderations", "/classifications", "/v1/classify"),
        inputs=("input", "inputs"),
        answers=("results", "classifications"),
    ),
    # Replies in text, of which we do not follow the history or the tools
    Endpoint(
        name="cohere-chat-v1",
        operation="chat",
        endings=("/v1/chat",),
        inputs=("message",),
        answers=("text", "response.text"),
        streams_lines=True,
    ),
    Endpoint(
        name="generate",  # Cohere and Ollama
        operation="text_completion",
        endings=("/v1/generate", "/api/generate"),
        inputs=("prompt",),
        answers=("response", "generations.text"),
        streams_lines=True,
    ),
    Endpoint(
        name="mistral-conversations",
        operation="chat",
        endings=("/v1/conversations",),
        inputs=("inputs",),
        answers=("outputs.content",),
        needs_model=False,
    ),
    # Any other model at Bedrock or Vertex AI. Each has a form of its own.
    Endpoint(
        name="cloud-model",
        operation="predict",
        endings=("/invoke", "/invoke-with-response-stream", "Predict", ":predict"),
        pattern=r"/publishers/.*/models/(?!count-tokens)|" + _BEDROCK.format(r"\."),
        inputs=(),
    ),
    # Work that goes on after the response, which therefore has no usage
    Endpoint(
        name="batch",
        operation="batch",
        endings=("/batches", "/batch/jobs"),
        inputs=("input_file_id", "input_files"),
        pattern=r"/v\d\w*/batch|/openai/batches",
        default_model="batch",
    ),
    Endpoint(
        name="inline-batch",  # applications have a /batches with such fields too
        operation="batch",
        endings=(
            "/v1/messages/batches",
            "/v1/batch/jobs",
            ":batchGenerateContent",
            ":asyncBatchEmbedContent",
        ),
        inputs=("requests", "batch"),
        default_model="batch",
    ),
    Endpoint(
        name="openai-assistants",
        operation="hosted_run",
        endings=("/runs",),
        pattern=r"/threads/(thread_[^/]+/)?runs$",
        inputs=("assistant_id",),
        default_model="assistant",
    ),
)
