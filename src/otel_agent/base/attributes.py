"""The names of span attributes, events and metrics.

The GenAI constants in OpenTelemetry's package are deprecated, so we define our own.
"""

# Instrumentation scopes
SCOPE = "otel_agent"
LOG_SCOPE = "log:"  # prefixes the scope of a span that was made from a log record
TRANSCRIPT_SCOPE = "transcript:"  # prefixes the name of the agent whose transcript was imported
ANTHROPIC_SCOPE = "com.anthropic.sdk.python"

# Operations
OPERATION = "gen_ai.operation.name"
INVOKE_AGENT = "invoke_agent"
EXECUTE_TOOL = "execute_tool"
RETRIEVAL = "retrieval"
CHAT_OPERATIONS = frozenset({"chat", "generate_content", "text_completion"})
# Billed calls that are no turn of a conversation. The conventions name only the first.
NON_CHAT_OPERATIONS = frozenset(
    {
        "embeddings",
        "rerank",
        "generate_image",
        "generate_video",
        "generate_speech",
        "transcribe",
        "ocr",
        "decide",
        "classify",
        "predict",
        "batch",
        "hosted_run",
    }
)
CALL_OPERATIONS = CHAT_OPERATIONS | NON_CHAT_OPERATIONS

# Any span
SESSION = "session.id"
CONVERSATION = "gen_ai.conversation.id"
USER = "user.id"
ERROR_TYPE = "error.type"
COST = "operation.cost"

# Token counts. An attribute's name is one of the two prefixes and then a kind of token.
USAGE = "gen_ai.usage."
AGGREGATED_USAGE = "gen_ai.aggregated_usage."
INPUT_TOKENS = "input_tokens"
OUTPUT_TOKENS = "output_tokens"
CACHE_READ_TOKENS = "cache_read.input_tokens"
CACHE_WRITE_TOKENS = "cache_write.input_tokens"
REASONING_TOKENS = "reasoning.output_tokens"

# Chats
AGENT_NAME = "gen_ai.agent.name"
WORKFLOW_NAME = "gen_ai.workflow.name"
WORKFLOW_KEY = "otel_agent.workflow_key"
AGGREGATED_COST = "gen_ai.aggregated_usage.cost"
PARENT_CHAT = "otel_agent.parent_chat.span_id"
STATUS = "otel_agent.status"
CALLED_BY = "otel_agent.called_by"  # of a sub-agent that works on its parent's own task
TRIAL = "otel_agent.trial"  # "replay" or "rerun", on a chat that is no real traffic
ABSORBED = "otel_agent.absorbed_chats"  # as TRACE_ID-SPAN_ID: those that were its own steps
WAITED_MS = "otel_agent.waited_ms"  # for a person
# An exported span cannot be opened again, so a chat that goes on gets a further span with these.
RESUMES = "otel_agent.resumes.span_id"
RESUMES_START = "otel_agent.resumes.start_time"  # in nanoseconds
RESUMES_COUNT = "otel_agent.resumes.count"
UNPRICED_CALLS = "otel_agent.unpriced_calls"
DATASET_ID = "otel_agent.dataset_id"
SCENARIO_ID = "otel_agent.scenario_id"
CHAT_FIRST_CHUNK_MS = "otel_agent.first_chunk_latency_ms"
CHAT_FIRST_TOKEN_MS = "otel_agent.first_token_latency_ms"
PHASE_MS = {
    name: f"otel_agent.{name}_ms"
    for name in (
        "prompt_build",
        "tools_build",
        "model_resolve",
        "message_assembly",
        "stream_setup",
        "tool_loop",
    )
}

# Everything inside a chat
CHAT = "otel_agent.chat.span_id"
CHAT_AGENT_NAME = "otel_agent.helper"  # the name of the chat's agent

# Calls
PROVIDER = "gen_ai.provider.name"
REQUEST_MODEL = "gen_ai.request.model"
REQUEST_STREAM = "gen_ai.request.stream"
RESPONSE_MODEL = "gen_ai.response.model"
RESPONSE_ID = "gen_ai.response.id"
FINISH_REASONS = "gen_ai.response.finish_reasons"
FIRST_CHUNK = "gen_ai.response.time_to_first_chunk"
FIRST_TOKEN = "otel_agent.time_to_first_token"
SERVER_ADDRESS = "server.address"
SERVER_PORT = "server.port"
HTTP_STATUS = "http.response.status_code"
OUTCOME = "otel_agent.outcome"
ATTEMPT = "otel_agent.attempt"
CACHE_SAVED = "otel_agent.cache_saved"
INPUT_PRICE = "otel_agent.price.input"
CACHE_READ_PRICE = "otel_agent.price.cache_read"
TOOL_REQUESTS = "otel_agent.tool_requests"
REPLAYED = "otel_agent.replayed"
REPLAYED_COST = "otel_agent.replayed_cost"  # what the call cost when it was recorded
GATEWAY_CACHE_HIT = "otel_agent.gateway_cache_hit"  # a gateway answered, and nobody was billed
# The model never ran, so a missing cost does not mean an unknown cost.
REJECTED = "otel_agent.rejected"
# The count of its output is not the final one, so its cost is a lower bound.
PARTIAL_USAGE = "otel_agent.partial_usage"
# The span holds the end of a background response, which another process may have started.
FETCHED = "otel_agent.fetched"
# The span is another library's, for a call that we record too.
REPEATS_CALL = "otel_agent.repeats_call"

# Calls under [[budgets]]
RECORDER = "otel_agent.recorder"  # lets a process tell its own calls from those of others
BUDGET_ESTIMATE = "otel_agent.budget_estimate"  # counts against budgets while the cost is unknown

# The proxy
IN_PROXY = "otel_agent.proxy"  # on every span that the proxy makes
INPUT_MODEL = "otel_agent.proxy.input_model"
KEY_ID = "otel_agent.proxy.key_id"
COMPLETION_ID = "otel_agent.proxy.completion_id"
# The ids of the proxy's trace, chat and span. Both the proxy's span and its client's carry them.
PROXY_CALL = "otel_agent.proxy.call"
PROXY_CALL_HEADER = "x-otel-agent-call"

# Tool calls
TOOL_NAME = "gen_ai.tool.name"
TOOL_CALL_ID = "gen_ai.tool.call.id"
TOOL_TYPE = "gen_ai.tool.type"
PROVIDER_TOOL = "extension"
TOOL_SERVER = "otel_agent.tool.server"
# The tool stopped to wait for a person, and has neither succeeded nor failed.
PAUSED = "otel_agent.paused"
SUCCESS_UNKNOWN = "otel_agent.success_unknown"  # the result does not say whether the tool succeeded
INFERRED = "otel_agent.inferred"

# Other steps, and events
PHASE = "otel_agent.phase"
NODE = "otel_agent.node"  # of a graph
WAIT = "otel_agent.wait"
DATA_SOURCE = "gen_ai.data_source.id"  # the name of a retriever or a reranker
EVENT = "otel_agent.event"
UNRECORDED_EVENT = "unrecorded_traffic"

# Scores
SCORE = "otel_agent.score"  # on a span that only carries the event
EVALUATION_EVENT = "gen_ai.evaluation.result"
EVALUATION_NAME = "gen_ai.evaluation.name"
EVALUATION_VALUE = "gen_ai.evaluation.score.value"
EVALUATION_LABEL = "gen_ai.evaluation.score.label"
EVALUATION_COMMENT = "gen_ai.evaluation.explanation"

# Metrics
TOKEN_USAGE_METRIC = "gen_ai.client.token.usage"
DURATION_METRIC = "gen_ai.client.operation.duration"
COST_METRIC = "otel_agent.cost"
TOKEN_TYPE = "gen_ai.token.type"

# Content. Exported spans carry it only if the user asks for that.
INPUT_MESSAGES = "gen_ai.input.messages"
OUTPUT_MESSAGES = "gen_ai.output.messages"
SYSTEM_INSTRUCTIONS = "gen_ai.system_instructions"
TOOL_DEFINITIONS = "gen_ai.tool.definitions"
TOOL_ARGUMENTS = "gen_ai.tool.call.arguments"
TOOL_RESULT = "gen_ai.tool.call.result"
RETRIEVAL_QUERY = "gen_ai.retrieval.query.text"
RETRIEVAL_DOCUMENTS = "gen_ai.retrieval.documents"
DROPPED_DOCUMENTS = "otel_agent.retrieval.dropped_documents"  # by a reranker or a filter
