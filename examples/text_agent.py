"""An agent that acts in text. It gives the model no tools, and knows nothing of otel-agent.

OPENAI_API_KEY=... otel-agent run --max-repeats 3 -- python examples/text_agent.py
"""

import re

from openai import OpenAI

INSTRUCTIONS = """To count the letters of a word, end your reply with a line such as
Action: count_letters[apple]
You will get an Observation back. When you know the answer, reply with the answer alone."""

client = OpenAI()
messages = [
    {"role": "system", "content": INSTRUCTIONS},
    {"role": "user", "content": "How many letters has the word telemetry?"},
]
while True:
    reply = (
        client.chat.completions.create(model="gpt-5-mini", messages=messages)
        .choices[0]
        .message.content
    )
    action = re.search(r"Action: count_letters\[(.*)\]", reply)
    if action is None:
        break
    messages += [
        {"role": "assistant", "content": reply},
        {"role": "user", "content": f"Observation: {len(action[1])}"},
    ]
print(reply)
