"""Users of three customers ask the shop's agent, and rate its answers."""

from shop_agent import TRACE_IDS, ask

import otel_agent

VISITS = [
    ("acme", "ann", "Where is order 1042?"),
    ("acme", "bob", "Can I still return the helmet?"),
    ("globex", "cho", "Track order 7"),
    ("initech", "dev", "Find order 9"),
]

otel_agent.init()
for customer, user, question in VISITS:
    with otel_agent.session(f"visit-{user}", user=user, attributes={"customer": customer}):
        answer = ask(question)
    is_good = not answer.startswith(("no such order", "Sorry"))
    otel_agent.score(
        "thumbs",
        is_good,
        comment=None if is_good else "That does not help",
        trace_id=TRACE_IDS[question],
    )
