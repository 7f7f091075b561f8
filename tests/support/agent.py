"""An undecorated agent that does what a test scripts, on a clock that the test moves."""

import contextlib
import itertools
import json
import time

import otel_agent


class Clock:
    def __init__(self, monkeypatch):
        real = time.time_ns
        self.ns = real()
        monkeypatch.setattr(time, "time_ns", self._read)

    def _read(self):
        self.ns += 1000  # so that steps have an order
        return self.ns

    def wait(self, seconds):
        self.ns += int(seconds * 1e9)


class Agent:
    _ids = itertools.count(1)

    def __init__(self, provider, clock=None, system="You fix code.", **options):
        self.provider, self.clock, self.options = provider, clock, options
        self.client = provider.openai()
        self.messages = [{"role": "system", "content": system}]

    def user(self, text):
        self.messages.append({"role": "user", "content": text})
        return self

    def use(self, name, arguments, result, seconds=0, **reply):
        return self.use_together([(name, arguments, result)], seconds, **reply)

    def use_together(self, runs, seconds=0, **reply):
        ids = [f"call_{next(self._ids)}" for _ in runs]
        self.answer(
            "",
            tools=[
                (id, name, arguments) for id, (name, arguments, _) in zip(ids, runs, strict=True)
            ],
            **reply,
        )
        if seconds:
            self.clock.wait(seconds)
        for id, (_, _, result) in zip(ids, runs, strict=True):
            content = result if isinstance(result, str) else json.dumps(result)
            self.messages.append({"role": "tool", "tool_call_id": id, "content": content})
        return self

    def answer(self, text="Done.", **reply):
        self.provider.reply(text, **reply)
        response = self.client.chat.completions.create(
            **{"model": "gpt-5"} | self.options, messages=self.messages
        )
        self.messages.append(response.choices[0].message.model_dump(exclude_none=True))
        return self


@contextlib.contextmanager
def chat_about(helper, request):
    with otel_agent.chat(helper):
        otel_agent.annotate(user_message=request)
        yield


def runaway(agent, greps=12):
    """One healthy request, then one that searches in vain."""
    agent.user("what does the config say").use(
        "read_file", {"path": "app.toml"}, "port = 1"
    ).answer("Port 1.")
    agent.user("why is the test flaky")
    for number in range(greps):
        agent.use("grep", {"pattern": f"flaky{number}"}, [])
    return agent.answer("I could not find it.")


class TextAgent(Agent):
    """It gives the model no tools. It reads the reply, and sends the result back in the user's name."""

    def step(self, reply, result, **fields):
        return self.answer(reply, **fields).user(result)

    def shell(self, command, output="", code=0):
        reply = f"I will look at this next.\n\n```bash\n{command}\n```"
        return self.step(reply, f"<returncode>{code}</returncode>\n<output>\n{output}\n</output>")
