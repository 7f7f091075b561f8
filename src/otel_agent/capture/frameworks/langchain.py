"""Record LangChain's chains and tool calls."""

from typing import Any

from otel_agent.base.patching import Arguments
from otel_agent.capture.frameworks import langchain_retrieval
from otel_agent.capture.frameworks.hooks import hook, is_outside_any_chat
from otel_agent.capture.frameworks.langchain_config import conversation_in, question_in
from otel_agent.capture.frameworks.runs import FrameworkRun
from otel_agent.protocols import lenient_json
from otel_agent.tracing import scope
from otel_agent.tracing.answers import answer_in_state
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.tool import ToolOutcome, begin_tool
from otel_agent.tracing.wrappers import Operation

LIBRARIES = {"langchain-core": "langchain_core", "langchain-classic": "langchain_classic"}

_METHODS = ("invoke", "ainvoke", "stream", "astream")
# A sequence of only these makes one call, which may be a step of the program's own loop. So the
# traffic decides what its chat is.
_PARTS_OF_ONE_CALL = {"BasePromptTemplate", "BaseLanguageModel", "BaseLLMOutputParser"}


def install() -> None:
    chains = [
        f"{chain}.{method}"
        for chain in ("RunnableSequence", "RunnableParallel", "RunnableLambda")
        for method in _METHODS
    ]
    hook("langchain_core.runnables.base", chains, _begin_chain, follow_generators=True)
    models = ["BaseChatModel.invoke", "BaseChatModel.ainvoke"]
    hook("langchain_core.language_models.chat_models", models, _begin_model)
    hook("langchain_classic.chains.base", ["Chain.invoke", "Chain.ainvoke"], _begin_chain)
    hook("langchain_core.tools.base", ["BaseTool.run", "BaseTool.arun"], _begin_tool)
    langchain_retrieval.install()


class _ChainRun(FrameworkRun):
    """A run of the outermost chain, which returns its answer or its whole state."""

    chain_input: object = None

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        if isinstance(result, dict):
            self.result = answer_in_state(result, self.chain_input)
        super().finish(result, error)


def _begin_chain(recorder: Recorder, arguments: Arguments) -> Operation | None:
    chat = scope.current().chat
    is_inside_a_run = chat is not None and FrameworkRun.current() is not None
    if is_inside_a_run:
        return None
    chain = arguments.self
    config = arguments.get(2, "config")
    run = _ChainRun(recorder, conversation_in(config))
    run.chain_input = arguments.get(1, "input")
    if not is_outside_any_chat(recorder) or _go_on_with_batch(run, config):
        return run
    question = question_in(run.chain_input)
    if not _makes_only_one_call(chain) and not (question and run.resume_retrieval(question)):
        name = (config or {}).get("run_name") or getattr(chain, "name", None)
        run.begin_chat(name, question).is_chain = True
    return run


def _begin_model(recorder: Recorder, arguments: Arguments) -> Operation | None:
    """Give a model's call outside any chain's run the conversation in its config."""
    config = arguments.get(2, "config")
    if not config or FrameworkRun.current() is not None:
        return None
    run = _ChainRun(recorder, conversation_in(config))
    if is_outside_any_chat(recorder):
        _go_on_with_batch(run, config)
    return run


def _go_on_with_batch(run: FrameworkRun, config: Any) -> bool:
    """Put a stage of `batch` into the chat of its input's earlier stage, if there is one.

    A batch runs each stage for all its inputs. Only their parent's id ties them together.
    """
    parent_id = getattr((config or {}).get("callbacks"), "parent_run_id", None)
    if parent_id is None:
        return False
    run.resume_keys.add(parent_id)
    return run.go_on_with(parent_id)


def _makes_only_one_call(chain: Any) -> bool:
    """Whether a chain is at most a prompt, a model and a parser."""
    steps = getattr(chain, "steps", None)
    if not isinstance(steps, list):
        return False
    kinds = []
    for step in steps:
        bases = type(getattr(step, "bound", step)).__mro__
        kinds.append(_PARTS_OF_ONE_CALL & {base.__name__ for base in bases})
    return all(kinds) and kinds.count({"BaseLanguageModel"}) <= 1


def _begin_tool(recorder: Recorder, arguments: Arguments) -> Operation:
    tool = arguments.self
    tool_input = arguments.get(1, "tool_input")
    if isinstance(tool_input, dict):
        # LangGraph adds its state and its runtime, which the model never saw.
        injected = getattr(tool, "_injected_args_keys", ())
        tool_input = {key: value for key, value in tool_input.items() if key not in injected}
    call_id = arguments.keywords.get("tool_call_id")
    return begin_tool(
        recorder, tool.name, tool_input, "langchain", call_id=call_id, read=_read_result
    )


def _read_result(result: Any) -> ToolOutcome:
    if type(result).__name__ != "ToolMessage":
        return ToolOutcome(result)
    return ToolOutcome(lenient_json.text_if_plain(result.content), failed=result.status == "error")
