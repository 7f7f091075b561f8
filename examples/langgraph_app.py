"""A help desk in LangGraph, with no otel-agent code. Needs OPENAI_API_KEY.

    pip install langchain langchain-openai numpy
    otel-agent run -- python examples/langgraph_app.py

A supervisor sends each question to a researcher, who searches the handbook. A person approves what
the researcher found, and a writer then answers.
"""

import time

from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.tools import create_retriever_tool
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

HANDBOOK = {
    "refunds.md": "A refund reaches your card within five working days.",
    "shipping.md": "Shipping is free from $50, and takes two days.",
    "returns.md": "You can return an unused item for 30 days.",
}
ROUTING = "Reply with one word: researcher if facts are missing, writer if not, FINISH if answered."

model = ChatOpenAI(model="gpt-5-mini")
embeddings = OpenAIEmbeddings(model="text-embedding-3-small", check_embedding_ctx_length=False)
pages = [Document(text, metadata={"source": name}) for name, text in HANDBOOK.items()]
retriever = InMemoryVectorStore.from_documents(pages, embeddings).as_retriever(
    search_kwargs={"k": 2}
)
search = create_retriever_tool(retriever, "search_handbook", "Search the shop's handbook.")


def supervisor(state: MessagesState) -> Command:
    choice = model.invoke([("system", ROUTING), *state["messages"]]).text.strip()
    return Command(goto=choice if choice in ("researcher", "writer") else END)


def approval(state: MessagesState) -> dict:
    interrupt("May I use what the researcher found?")
    return {}


builder = StateGraph(MessagesState)
builder.add_node(supervisor)
builder.add_node(approval)
builder.add_node("researcher", create_agent(model, [search], name="researcher"))
builder.add_node("writer", create_agent(model, system_prompt="Answer in one line.", name="writer"))
builder.add_edge(START, "supervisor")
builder.add_edge("researcher", "approval")
builder.add_edge("approval", "supervisor")
builder.add_edge("writer", "supervisor")
help_desk = builder.compile(checkpointer=InMemorySaver(), name="help_desk")


def ask(user: str, question: str) -> str:
    config = {"configurable": {"thread_id": f"{user}-visit", "user_id": user}}
    state = help_desk.invoke({"messages": [("user", question)]}, config)
    while "__interrupt__" in state:
        time.sleep(1)  # a person reads it
        state = help_desk.invoke(Command(resume=True), config)
    return state["messages"][-1].text


if __name__ == "__main__":
    print(ask("ann", "When do I get my refund?"))
    print(ask("bob", "Is shipping free?"))
