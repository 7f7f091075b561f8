"""Record LangGraph's runs, with their nodes and the agents in those."""

from typing import Any

from otel_agent.base.guard import guard
from otel_agent.base.patching import Arguments, Function, patch
from otel_agent.capture.frameworks.hooks import hook
from otel_agent.capture.frameworks.langchain_config import conversation_in, question_in
from otel_agent.capture.frameworks.runs import FrameworkRun
from otel_agent.tracing import scope
from otel_agent.tracing.answers import answer_in_state, reply_at_the_end
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.steps import Node
from otel_agent.tracing.wrappers import Operation

LIBRARIES = {"langgraph": "langgraph"}

_DEFAULT_NAME = "LangGraph"
_HIDDEN_TAG = "langsmith:hidden"


def install() -> None:
    hook("langgraph.pregel.main", ["Pregel.stream", "Pregel.astream"], _begin_graph)
    hook("langgraph.pregel._runner", ["run_with_retry", "arun_with_retry"], _begin_node)
    # Whatever a graph streams, its final state is known only here.
    patch("langgraph.pregel._loop", "PregelLoop._suppress_interrupt", _wrap_end, optional=True)


def _begin_graph(recorder: Recorder, arguments: Arguments) -> Operation:
    """Begin a graph's run. In a tool it is a sub-agent, and so is an agent in a node."""
    graph = arguments.self
    graph_input = arguments.get(1, "input")
    conversation = conversation_in(
        graph.config, arguments.get(2, "config"), run_context=arguments.keywords.get("context")
    )
    run = FrameworkRun(recorder, conversation)
    thread = (graph.name, str(conversation.session))
    users_thread = thread if conversation.user is None else (*thread, str(conversation.user))
    if conversation.session is not None:
        run.resume_keys |= {thread, users_thread}  # the run that resumes need not name the user
    question = question_in(graph_input) or _question_in_command(graph_input)
    has_an_answer = getattr(graph_input, "resume", None) is not None
    is_resuming = graph_input is None or (has_an_answer and question is None)

    here = scope.current()
    if here.step and here.step.kind == "node" and _is_an_agent(graph):
        name = here.step.name if graph.name == _DEFAULT_NAME else graph.name
        run.begin_chat(name, called_by="node")
    elif here.chat and not here.tool:
        if is_resuming:
            here.chat.end_pause()
    elif not (is_resuming and run.resume_chat([users_thread])):
        run.begin_chat(graph.name, question)
    return run


def _question_in_command(graph_input: Any) -> str | None:
    """Return the user's next question, from a graph that waits for it with `interrupt`."""
    text = getattr(graph_input, "resume", None)
    if isinstance(text, str) and text.rstrip().endswith(("?", "？")):
        return text
    return None


def _is_an_agent(graph: Any) -> bool:
    """Whether a graph has a name, or is one of the ready-made agents."""
    metadata = (graph.config or {}).get("metadata") or {}
    is_ready_made = "ls_integration" in metadata or {"agent", "tools"} <= graph.nodes.keys()
    return bool(graph.name != _DEFAULT_NAME or is_ready_made)


def _begin_node(recorder: Recorder, arguments: Arguments) -> Operation | None:
    task = arguments.get(0, "task")
    is_hidden = task.name == "__start__" or _HIDDEN_TAG in (task.config.get("tags") or ())
    if is_hidden or scope.current().chat is None:
        return None
    return Node(recorder, task.name)


def _wrap_end(original: Function) -> Function:
    def end_loop(loop: Any, kind: Any, error: Any, *args: Any, **kwargs: Any) -> Any:
        is_suppressed = original(loop, kind, error, *args, **kwargs)
        with guard:
            run = FrameworkRun.current()
            if run and error is None:
                run.result = answer_in_state(loop.output, loop.input)
                run.resume_keys.clear()  # to run it again from a checkpoint is another request
            elif run and is_suppressed:
                run.is_paused = True
                run.result = reply_at_the_end(loop.output) or _question_for_the_person(error)
        return is_suppressed

    return end_loop


def _question_for_the_person(interruption: BaseException) -> object:
    """Return what the graph passed to `interrupt`. Without a reply, that is its answer."""
    interrupts = interruption.args[0] if interruption.args else ()
    return interrupts[0].value if interrupts else None
