"""A framework's app shows as its author built it: answers, users, nodes, agents and documents."""

import asyncio
import dataclasses
import json
import runpy
import sys
import time

import agents
import langchain.agents
import openai
import pydantic
import pydantic_ai
import pytest
from langchain_core.documents import BaseDocumentCompressor, Document
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda, RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import otel_agent
from support import cli, help_desk
from support.processes import BIN, ROOT, run
from support.provider import HELLO
from support.replies import Reply
from support.store import Store
from support.web import Site

agents.set_trace_processors([])  # or it uploads its traces

QUESTION = "When do I get my refund?"
ANSWER = "Good news: A refund reaches your card within five working days."


def steps(store, kind):
    return store.query("SELECT * FROM spans WHERE kind = ? ORDER BY ts, ts_extra_us", kind)


def requests_in(store):
    return [chat for chat in store.chats() if chat.parent_chat_id is None]


def llm(provider):
    return ChatOpenAI(model="gpt-5", base_url=provider.serve(), api_key="mock", stream_usage=True)


def graph_of(*nodes, state=MessagesState, **options):
    builder = StateGraph(state).add_sequence(nodes)
    return builder.add_edge(START, nodes[0].__name__).compile(**options)


def run_example(provider, monkeypatch):
    provider.model = help_desk.model
    monkeypatch.setenv("OPENAI_API_KEY", "mock")
    monkeypatch.setenv("OPENAI_BASE_URL", provider.serve())
    runpy.run_path(ROOT / "examples" / "langgraph_app.py", run_name="__main__")


@pytest.mark.both_stores
def test_the_example(provider, store, site, monkeypatch):
    run_example(provider, monkeypatch)

    indexing, ann, bob = requests_in(store)
    assert (ann.session_id, ann.user_id) == ("ann-visit", "ann")
    assert (bob.session_id, bob.user_id) == ("bob-visit", "bob")
    assert (ann.helper_name, ann.user_message) == ("help_desk", QUESTION)
    assert ann.assistant_message == ANSWER
    assert ann.waited_ms >= 1000
    assert [node.name for node in steps(store, "node") if node.chat_span_id == ann.span_id] == [
        *("supervisor", "researcher", "approval", "approval"),
        *("supervisor", "writer", "supervisor"),
    ]

    usage = cli.data("usage", "--by", "agent")
    calls_by_agent = {group["key"]: group["llm_calls"] for group in usage["groups"]}
    assert calls_by_agent == {"help_desk": 6, "researcher": 6, "writer": 2, None: 1}
    assert (usage["total"]["chats"], usage["total"]["requests"]) == (7, 3)
    assert usage["total"]["mean_cost_usd"] == pytest.approx(usage["total"]["cost_usd"] / 3)
    of_ann = next(one for one in cli.data("usage", "--by", "user")["groups"] if one["key"] == "ann")
    assert of_ann["mean_cost_usd"] == of_ann["cost_usd"]

    (request,) = cli.data("report", "ann-visit")["chats"]
    assert request["task_ms"] == pytest.approx(ann.latency_ms, abs=2)
    assert cli.findings("ann-visit") == []

    retrieval = steps(store, "retrieval")[0]
    page = site.words(f"/chats/{ann.id}", step=f"span-{retrieval.id}")
    assert "Document 1, score 1, from refunds.md A refund reaches" in page
    assert "waiting for a person" in page
    assert "are no scenarios" in cli.refusal("scenarios", indexing.session_id)
    assert QUESTION in cli.text("scenarios", "ann-visit")


def test_the_example_in_jaeger(provider, default_store, jaeger):
    provider.model = help_desk.model
    variables = {"OPENAI_API_KEY": "mock", "OPENAI_BASE_URL": provider.serve()}
    program = (sys.executable, ROOT / "examples" / "langgraph_app.py")

    run(BIN / "otel-agent", "run", "--", *program, **variables, **jaeger.over("grpc"))

    ann = requests_in(default_store)[1]
    rows = sum(
        len(default_store.query(f"SELECT id FROM {table} WHERE trace_id = ?", ann.trace_id))
        for table in ("llm_chats", "llm_calls", "tool_calls", "spans")
    )
    spans = jaeger.spans(ann.trace_id, rows + 1)  # the chat has a second span after its pause
    names = {span.id: span.name for span in spans}
    parents = {span.name: names.get(span.parent) for span in spans}
    assert parents["invoke_agent researcher"] == "node researcher"
    assert parents["retrieval VectorStoreRetriever"] == "execute_tool search_handbook"
    assert parents["wait"] == "invoke_agent help_desk"
    assert {span.tags["user.id"] for span in spans} == {"ann"}


def test_exported_spans_agree_with_the_store(
    provider, default_store, application, monkeypatch, tmp_path
):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    otel_agent.init(tracer_provider=application)
    run_example(provider, monkeypatch)
    ann = requests_in(default_store)[1]
    exported = application.spans()

    parts = [
        span
        for span in exported
        if span.name == "invoke_agent help_desk" and span.attributes["user.id"] == "ann"
    ]
    assert len(parts) == 2
    part_ms = sum(span.end_time - span.start_time for span in parts) / 1e6
    assert part_ms == pytest.approx(ann.latency_ms, abs=5)
    cost = sum(span.attributes["gen_ai.aggregated_usage.cost"] for span in parts)
    assert cost == pytest.approx(ann.estimated_cost_usd)
    names = {span.name for span in exported}
    assert {"node supervisor", "invoke_agent writer", "retrieval VectorStoreRetriever"} <= names

    received = Store(tmp_path / "received.sqlite")
    site = Site(otel_agent.evals_app(db=received.address))
    for span in reversed(exported):
        body = encode_spans([span]).SerializeToString()
        site.post("/v1/traces", content=body, headers={"content-type": "application/x-protobuf"})

    def essentials(store):
        columns = "helper_name, user_id, status, latency_ms, waited_ms, estimated_cost_usd"
        chats = store.query(f"SELECT {columns}, assistant_message FROM llm_chats ORDER BY span_id")
        documents = [json.loads(one.attributes_json) for one in steps(store, "retrieval")]
        return chats, documents, len(steps(store, "node")), len(steps(store, "wait"))

    assert essentials(received) == essentials(default_store)


def test_what_the_program_names_wins_over_the_config(provider, store):
    def answer(state):
        return {"messages": [llm(provider).invoke(state["messages"])]}

    config = {
        "configurable": {"thread_id": "t1", "user_id": "ann", "api_key": "not-an-attribute"},
        "metadata": {"plan": "pro", "region": "eu"},
        "tags": ["beta"],
    }
    graph = graph_of(answer)
    graph.invoke({"messages": [HELLO]}, config)
    with otel_agent.session("mine", user="bob", attributes={"plan": "free"}):
        graph.invoke({"messages": [HELLO]}, config)
    with otel_agent.chat("handler"):
        graph.invoke({"messages": [HELLO]}, config)

    by_config, by_program, declared = store.chats()
    assert (by_config.session_id, by_config.user_id) == ("t1", "ann")
    assert json.loads(by_config.attributes_json) == {
        "plan": "pro",
        "region": "eu",
        "tags": ["beta"],
    }
    assert (by_program.session_id, by_program.user_id) == ("mine", "bob")
    assert json.loads(by_program.attributes_json)["plan"] == "free"
    assert (declared.helper_name, declared.user_id) == ("handler", "ann")


@pytest.mark.parametrize("way", ["invoke", "updates", "messages", "ainvoke"])
def test_a_graphs_answer_is_in_its_final_state_however_it_is_run(provider, store, way):
    provider.reply("found it")
    provider.reply("FINISH")

    def worker(state):
        report = llm(provider).invoke(state["messages"]).text
        return {"messages": [HumanMessage(report, name="worker")]}

    def supervisor(state):
        llm(provider).invoke(state["messages"])

    graph = graph_of(worker, supervisor)
    if way == "invoke":
        graph.invoke({"messages": [HELLO]})
    elif way == "ainvoke":
        asyncio.run(graph.ainvoke({"messages": [HELLO]}))
    else:
        list(graph.stream({"messages": [HELLO]}, stream_mode=way))

    assert store.only_chat().assistant_message == "found it"
    assert {call.parent_span_id for call in store.calls()} == {
        node.span_id for node in steps(store, "node")
    }


def test_a_slow_node_has_its_own_share_of_the_time(provider, store, site):
    def load_customer(state):
        time.sleep(0.2)

    def answer(state):
        return {"messages": [llm(provider).invoke(state["messages"])]}

    graph_of(load_customer, answer).invoke({"messages": [HELLO]})

    timing = site.chat("hello")["chat"]["timing"]
    assert timing["steps"]["load_customer"] >= 200
    parts = timing["ai_ms"] + timing["tool_ms"] + sum(timing["steps"].values()) + timing["other_ms"]
    assert parts == timing["task_ms"]


def test_a_wait_inside_a_declared_chat_is_no_latency(provider, store):
    def answer(state):
        interrupt("May I?")
        return {"messages": [llm(provider).invoke(state["messages"])]}

    graph = graph_of(answer, checkpointer=InMemorySaver())
    config = {"configurable": {"thread_id": 1}}
    with otel_agent.chat("desk"):
        graph.invoke({"messages": [HELLO]}, config)
        time.sleep(0.3)
        graph.invoke(Command(resume="yes"), config)

    chat = store.only_chat()
    (wait,) = steps(store, "wait")
    assert chat.waited_ms >= 300
    assert chat.waited_ms == pytest.approx(wait.latency_ms, abs=1)


def test_a_worker_that_repeats_itself_on_each_visit_is_a_loop(provider, default_store):
    otel_agent.init(limits=otel_agent.Limits(max_repeats=4))

    def search(query: str) -> str:
        """Search."""
        return "the same page"

    def model(body):
        if body["messages"][-1]["role"] == "tool":
            return Reply("Nothing new.")
        return Reply("", [(f"call_{len(provider.requests)}", "search", {"query": "refund"})])

    provider.model = model
    builder = StateGraph(MessagesState)
    builder.add_node("worker", langchain.agents.create_agent(llm(provider), [search]))
    builder.add_edge(START, "worker").add_conditional_edges(
        "worker", lambda _: "worker", ["worker", END]
    )

    with pytest.raises(otel_agent.LimitExceeded):
        builder.compile().invoke({"messages": [HELLO]}, {"recursion_limit": 12})

    assert {chat.helper_name for chat in default_store.chats()} == {"LangGraph", "worker"}
    assert cli.kinds().count("loop") == 1


class KeepTheFirst(BaseDocumentCompressor):
    def compress_documents(self, documents, query, callbacks=None):
        first = documents[0]
        return [first.model_copy(update={"metadata": first.metadata | {"relevance_score": 0.9}})]


@pytest.fixture
def handbook(provider, store):
    provider.model = lambda body: help_desk.vectors(body) if "input" in body else Reply("5 days.")
    embeddings = OpenAIEmbeddings(
        base_url=provider.serve(), api_key="mock", check_embedding_ctx_length=False
    )
    texts = {"refunds.md": "A refund takes 5 days.", "shipping.md": "Shipping is free."}
    pages = [Document(text, metadata={"source": name}) for name, text in texts.items()]
    return InMemoryVectorStore.from_documents(pages, embeddings)


@pytest.mark.parametrize("way", ["invoke", "stream", "ainvoke", "astream"])
def test_a_chain_is_one_chat_with_its_retriever_and_reranker(provider, store, handbook, way):
    retriever = handbook.as_retriever()
    rerank = RunnableLambda(lambda found: KeepTheFirst().compress_documents(found, QUESTION))
    prompt = ChatPromptTemplate.from_template("{context}\n{question}")
    chain = (
        {"context": retriever | rerank, "question": RunnablePassthrough()}
        | prompt
        | llm(provider)
        | StrOutputParser()
    )
    config = {"metadata": {"session_id": "visit", "user_id": "ann"}}

    async def streamed():
        return [piece async for piece in chain.astream(QUESTION, config)]

    ways = {
        "invoke": lambda: chain.invoke(QUESTION, config),
        "stream": lambda: list(chain.stream(QUESTION, config)),
        "ainvoke": lambda: asyncio.run(chain.ainvoke(QUESTION, config)),
        "astream": lambda: asyncio.run(streamed()),
    }
    ways[way]()

    _, chat = store.chats()
    assert (chat.user_message, chat.assistant_message) == (QUESTION, "5 days.")
    assert (chat.session_id, chat.user_id, chat.llm_calls_count) == ("visit", "ann", 2)
    found, reranked = (json.loads(step.attributes_json) for step in steps(store, "retrieval"))
    assert found["gen_ai.retrieval.query.text"] == QUESTION
    documents = found["gen_ai.retrieval.documents"]
    assert [document["source"] for document in documents] == ["refunds.md", "shipping.md"]
    assert documents[0]["score"] > documents[1]["score"]
    assert [one["score"] for one in reranked["gen_ai.retrieval.documents"]] == [0.9]
    (dropped,) = reranked["otel_agent.retrieval.dropped_documents"]
    assert dropped["content"] == "Shipping is free."


def test_a_search_and_then_a_call_with_no_chain_are_one_chat(provider, store, handbook):
    for question in (QUESTION, "Is shipping free?"):
        found = handbook.similarity_search(question)
        llm(provider).invoke(f"{found[0].page_content}\n{question}")

    _, first, second = store.chats()
    assert (first.user_message, first.assistant_message) == (QUESTION, "5 days.")
    assert (second.user_message, second.llm_calls_count) == ("Is shipping free?", 2)


def test_documents_are_content(provider, default_store):
    otel_agent.init(content=False)

    @otel_agent.traced_tool(retrieval=True)
    def search(query):
        return ["a private page"]

    search("a private question")

    assert len(steps(default_store, "retrieval")) == 1
    assert b"private" not in default_store.every_byte()


@pytest.mark.parametrize("is_composite", [False, True])
def test_a_chain_in_the_programs_own_tool_loop_is_still_one_chat(provider, store, is_composite):
    provider.call_tool("weather", {"city": "Rome"})
    provider.reply("Sunny.")
    chain = ChatPromptTemplate([("placeholder", "{messages}")]) | llm(provider)
    if is_composite:
        chain = RunnablePassthrough.assign(today=lambda _: "Monday") | chain

    asked = chain.invoke({"messages": [HELLO]})
    chain.invoke({"messages": [HELLO, asked, ToolMessage("sun", tool_call_id="call_1")]})

    chat = store.only_chat()
    assert (chat.status, chat.assistant_message, chat.tool_calls_count) == ("ok", "Sunny.", 1)


def agents_model(provider):
    client = openai.AsyncOpenAI(base_url=provider.serve(), api_key="mock")
    return agents.OpenAIChatCompletionsModel("gpt-5", client)


@dataclasses.dataclass
class Customer:
    user_id: str


class Refund(pydantic.BaseModel):
    amount: float


@pytest.mark.parametrize("stream", [False, True])
def test_each_agent_of_a_handoff_has_its_own_cost(provider, store, stream):
    provider.call_tool("transfer_to_billing", {})
    provider.reply('{"amount": 12.5}', input=5000)
    billing = agents.Agent("billing", model=agents_model(provider), output_type=Refund)
    triage = agents.Agent("triage", model=agents_model(provider), handoffs=[billing])
    options = {
        "session": agents.SQLiteSession("visit-7"),
        "context": Customer("ann"),
        "run_config": agents.RunConfig(
            trace_metadata={"plan": "pro"},
            model_settings=agents.ModelSettings(include_usage=True),
        ),
    }

    async def streamed():
        async for _ in agents.Runner.run_streamed(triage, "Refund me", **options).stream_events():
            pass

    asyncio.run(streamed() if stream else agents.Runner.run(triage, "Refund me", **options))

    first, second = store.chats()
    assert (first.helper_name, first.input_tokens) == ("triage", 100)
    assert (second.helper_name, second.input_tokens) == ("billing", 5000)
    assert second.parent_chat_id == first.id
    assert {(chat.session_id, chat.user_id, chat.status) for chat in (first, second)} == {
        ("visit-7", "ann", "ok")
    }
    assert json.loads(first.attributes_json) == {"plan": "pro"}
    assert first.assistant_message == '{"amount":12.5}'
    handoff = store.only_tool()
    assert (handoff.tool_name, handoff.parent_span_id) == ("transfer_to_billing", first.span_id)


def test_pydantic_ais_conversation_and_output(provider, store):
    provider.call_tool("final_result", {"amount": 12.5})
    model = OpenAIChatModel(
        "gpt-5", provider=OpenAIProvider(base_url=provider.serve(), api_key="mock")
    )
    agent = pydantic_ai.Agent(model, output_type=pydantic_ai.ToolOutput(Refund))

    asyncio.run(
        agent.run("Refund me", conversation_id="c1", user_id="ann", metadata={"plan": "pro"})
    )

    chat = store.only_chat()
    assert (chat.session_id, chat.user_id) == ("c1", "ann")
    assert json.loads(chat.attributes_json) == {"plan": "pro"}
    assert chat.assistant_message == '{"amount":12.5}'


def test_a_resume_finds_its_own_users_pause(provider, store):
    def reply(state):
        return {"messages": [llm(provider).invoke(state["messages"])]}

    def approve(state):
        interrupt("May I?")
        return {"messages": [("assistant", f"Done: {state['messages'][0].text}")]}

    def config(user):
        return {"configurable": {"thread_id": "1", "user_id": user}}

    graphs = {
        user: graph_of(reply, approve, checkpointer=InMemorySaver()) for user in ("ann", "bob")
    }
    for user, graph in graphs.items():
        graph.invoke({"messages": [("user", f"for {user}")]}, config(user))
    graphs["ann"].invoke(Command(resume=True), config("ann"))

    answers = [(chat.user_id, chat.assistant_message) for chat in store.chats()]
    assert answers == [("ann", "Done: for ann"), ("bob", "ok")]


def test_an_answer_that_a_checkpoint_kept_is_not_the_next_turns(provider, store):
    class State(MessagesState):
        answer: str
        result: str

    def reply(state):
        message = llm(provider).invoke(state["messages"])
        return {"messages": [message], "answer": state.get("answer", message.text), "result": "42"}

    graph = graph_of(reply, state=State, checkpointer=InMemorySaver())
    for text in ("Five days.", "You are welcome."):
        provider.reply(text)
        graph.invoke({"messages": [HELLO]}, {"configurable": {"thread_id": "1"}})

    assert [chat.assistant_message for chat in store.chats()] == ["Five days.", "You are welcome."]


def test_each_question_of_a_batch_is_one_chat(provider, store, handbook):
    prompt = ChatPromptTemplate.from_template("{context}\n{question}")
    inputs = {"context": handbook.as_retriever(), "question": RunnablePassthrough()}
    chain = inputs | prompt | llm(provider) | StrOutputParser()
    questions = {"ann": QUESTION, "bob": "Is shipping free?"}

    chain.batch([*questions.values()], [{"metadata": {"user_id": user}} for user in questions])

    _, *chats = store.chats()
    assert {chat.user_id: chat.user_message for chat in chats} == questions
    assert [(chat.llm_calls_count, chat.assistant_message) for chat in chats] == [
        (2, "5 days.")
    ] * 2
