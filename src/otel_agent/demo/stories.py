"""What happens in the made-up conversations of a bicycle shop's agents.

They have three recurring problems, and now and then a timeout:

- The support agent's prompt v8 makes it search in circles.
- The refunds agent's prompt starts with the time, and so breaks the cache.
- The supplier's stock service is failing.
"""

import base64
import itertools
from importlib import resources
from typing import NamedTuple

from otel_agent.demo.made_up_chat import Agent, Conversation, MadeUpChat

_PROMPT_V8_SINCE_DAYS = 4
_SUPPLIER_FAILING_SINCE_DAYS = 6

_PRODUCT_GROUPS = (
    "bicycles",
    "e-bikes",
    "helmets",
    "tyres",
    "lights",
    "locks",
    "clothes",
    "spare parts",
)
_POLICIES = (
    "returns are free within 30 days of delivery, if the customer has the order's number.",
    "a refund goes to the original card, and arrives within five working days.",
    "look the order up before you promise a day, and name the carrier.",
    "damage in transit needs a photo, which the customer sends within a week.",
    "never guess a price or a size. Ask the customer, or look in the catalogue.",
    "hand over to a person if the customer asks for one, or if it is about safety.",
)
_RULES = "".join(
    f"Rule {number}. For {group}, {policy}\n"
    for number, (group, policy) in enumerate(itertools.product(_PRODUCT_GROUPS, _POLICIES), 1)
)
_ITEMS = ("helmet", "rear light", "gravel tyre", "chain lock", "rain jacket", "saddle")
_SEARCH_SUFFIXES = ("", "policy", "terms", "faq", "help", "rules", "info", "guide")

WARRANTY_QUESTION = "Is my battery under warranty?"
_QUESTIONS_NOT_IN_THE_HELP = (
    WARRANTY_QUESTION,
    "Can I pay in instalments?",
    "Do you ship to Norway?",
)

SUPPORT_V7 = Agent(
    name="support",
    model="gpt-5-mini",
    system_prompt=(
        "You answer customers of a bicycle shop. "
        f"If the help pages have no answer, say so.\n{_RULES}"
    ),
    prompt_version="v7",
)
SUPPORT_V8 = Agent(
    name="support",
    model="gpt-5-mini",
    system_prompt=(
        "You answer customers of a bicycle shop. "
        f"Keep searching until you have an answer.\n{_RULES}"
    ),
    prompt_version="v8",
)
_REFUNDS = Agent(
    name="refunds",
    model="gpt-5",
    system_prompt=f"It is now {{time}}. You decide on refunds for a bicycle shop.\n{_RULES}",
    prompt_version="v3",
)
_FRAUD_CHECK = Agent(
    name="fraud-check",
    model="claude-haiku-4-5",
    system_prompt="You rate the risk of a refund.",
    prompt_version="v1",
)
_RESTOCK = Agent(
    name="restock",
    model="claude-haiku-4-5",
    system_prompt="You reorder what a bicycle shop is running out of.",
    prompt_version="v2",
)


class SupportChat(NamedTuple):
    """A chat of the support agent's, and whether it went well."""

    chat: MadeUpChat
    is_good: bool


def visit(conversation: Conversation, days_ago: float) -> None:
    """Have a customer ask the support agent up to three questions, and score each answer."""
    rng = conversation.rng
    agent = SUPPORT_V8 if days_ago < _PROMPT_V8_SINCE_DAYS else SUPPORT_V7
    possible_topics = ("order", "return", rng.choice(_QUESTIONS_NOT_IN_THE_HELP))
    for topic in rng.sample(possible_topics, rng.randint(1, 3)):
        chat, is_good = ask_support(conversation, agent, topic)
        gives_a_thumb = rng.random() < 0.6
        if is_good:
            if gives_a_thumb:
                chat.rate("thumbs", rng.random() < 0.92)
            chat.rate("helpful", round(rng.uniform(0.7, 1), 2))
        else:
            if gives_a_thumb:
                chat.rate("thumbs", False, comment="It took ages, and did not help.")
            chat.rate("helpful", round(rng.uniform(0.1, 0.4), 2))
        conversation.wait(seconds=40)


def ask_support(conversation: Conversation, agent: Agent, topic: str) -> SupportChat:
    """Add one chat about "order", "return", or a question that the help pages do not answer."""
    rng = conversation.rng
    chat = MadeUpChat(conversation, agent)
    order = rng.randint(1000, 9999)
    item = rng.choice(_ITEMS)
    is_good = True
    if topic == "order":
        _track_order(chat, order, item)
    elif topic == "return":
        _explain_returns(chat, item)
    elif agent is SUPPORT_V8:
        _search_without_result(chat, topic, searches=rng.randint(9, 16))
        chat.answer("I could not find anything.")
        chat.mark_as_made_by("otel_agent.demo.agent:ask")  # which has the same fault
        is_good = False
    else:
        _search_without_result(chat, topic, searches=1)
        chat.answer("I do not know, so I have asked a colleague.")
    return SupportChat(chat, is_good)


def _track_order(chat: MadeUpChat, order: int, item: str) -> None:
    parcel = f"PX-{order % 97}"
    chat.receive(f"Where is order {order}?")
    shipped = {"item": item, "state": "shipped", "parcel": parcel}
    chat.call_tool("find_order", {"number": order}, result=shipped)
    in_transit = "in transit, due on Thursday"
    chat.call_tool("track_parcel", {"code": parcel}, result=in_transit, seconds=0.6)
    chat.answer(f"Your {item} has shipped, and is due on Thursday.")


def _explain_returns(chat: MadeUpChat, item: str) -> None:
    policy = "Returns are free within 30 days of delivery."
    chat.receive(f"Can I still return the {item}?")
    chat.call_tool("search_help", {"query": "returns"}, result=[policy])
    chat.answer(f"Yes. {policy}")


def _search_without_result(chat: MadeUpChat, question: str, searches: int) -> None:
    """Search the help pages for variations on the question's longest word, and find nothing."""
    chat.receive(question)
    keyword = max(question.strip("?").split(), key=len).lower()
    for suffix in itertools.islice(itertools.cycle(_SEARCH_SUFFIXES), searches):
        chat.call_tool("search_help", {"query": f"{keyword} {suffix}".strip()}, result=[])


def refund(conversation: Conversation) -> None:
    """Have a customer ask for a refund, with a photo. A sub-agent checks it for fraud."""
    rng = conversation.rng
    order = rng.randint(1000, 9999)
    chat = MadeUpChat(conversation, _REFUNDS)
    chat.receive(f"Order {order} came in a crushed box. Can I have my money back?", _photo())
    delivered = {"item": rng.choice(_ITEMS), "state": "delivered", "paid": 59.0}
    chat.call_tool("find_order", {"number": order}, result=delivered)

    fraud_check = MadeUpChat(conversation, _FRAUD_CHECK, parent=chat)
    fraud_check.receive(f"Rate the refund of order {order}.")
    history = {"refunds_this_year": rng.randint(0, 1)}
    fraud_check.call_tool("refund_history", {"order": order}, result=history)
    fraud_check.answer("The risk is low.")

    if rng.random() < 0.3:
        chat.fail("TimeoutError: the payment service did not answer", after_seconds=30)
        return
    payment = {"order": order, "amount": 59.0}
    chat.call_tool("issue_refund", payment, result={"state": "sent"}, seconds=1.5)
    chat.answer("I have refunded $59.00. It reaches your card within five working days.")
    chat.rate("thumbs", rng.random() < 0.9)


def _photo() -> dict[str, str]:
    """Return the photo of a crushed parcel, as a part of a message."""
    image = resources.files("otel_agent.demo").joinpath("parcel.png").read_bytes()
    content = base64.b64encode(image).decode()
    return {"type": "blob", "modality": "image", "mime_type": "image/png", "content": content}


def restock(conversation: Conversation, days_ago: float) -> None:
    """Have the warehouse reorder five items. Lately, the supplier fails on every second one."""
    rng = conversation.rng
    chat = MadeUpChat(conversation, _RESTOCK)
    chat.receive("Reorder what is running low.")
    items = rng.sample(_ITEMS, 5)
    failing = []
    if days_ago < _SUPPLIER_FAILING_SINCE_DAYS:
        failing = items[1::2]
    for item in items:
        if item in failing:
            error = "HTTP 503: the supplier is busy"
            chat.call_tool("supplier_stock", {"item": item}, result=error, seconds=3, fails=True)
        else:
            stock = {"available": rng.randint(5, 80)}
            chat.call_tool("supplier_stock", {"item": item}, result=stock, seconds=0.7)
    chat.answer(f"I have reordered {len(items) - len(failing)} of {len(items)} items.")
