"""An undecorated agent that does what a test scripts, on a clock that the test moves."""

import contextlib
import itertools
import json
import time

import otel_agent


class Clock:
    """Replaces `time.time_ns` by a clock that moves only when it is read or told to wait."""

    def __init__(self, monkeypatch):
        self.ns = time.time_ns()
        monkeypatch.setattr(time, "time_ns", self._read)

    def _read(self):
        self.ns += 1000  # so that steps have an order
        return self.ns

    def wait(self, seconds):
        self.ns += int(seconds * 1e9)


class Agent:
    """Holds a conversation with the scripted provider. Its methods can be chained."""

    _ids = itertools.count(1)

    def __init__(self, provider, clock=None, system="You fix code.", **options):
        self.provider = provider
        self.clock = clock
        self.options = options
        self.client = provider.openai()
        self.messages = [{"role": "system", "content": system}]

    def user(self, text):
        self.messages.append({"role": "user", "content": text})
        return self

    def use(self, name, arguments, result, seconds=0, **reply):
        """Make a call in which the model asks for a tool, and add the tool's result."""
        return self.use_together([(name, arguments, result)], seconds, **reply)

    def use_together(self, runs, seconds=0, **reply):
        """Do as `use` does for several tools at once. Each run is (name, arguments, result)."""
        tools = []
        results = []
        for name, arguments, result in runs:
            call_id = f"call_{next(self._ids)}"
            tools.append((call_id, name, arguments))
            content = result if isinstance(result, str) else json.dumps(result)
            results.append({"role": "tool", "tool_call_id": call_id, "content": content})
        self.answer("", tools=tools, **reply)
        if seconds:
            self.clock.wait(seconds)
        self.messages += results
        return self

    def answer(self, text="Done.", **reply):
        """Make a call that the model answers with this text."""
        self.provider.reply(text, **reply)
        options = {"model": "gpt-5"} | self.options
        response = self.client.chat.completions.create(messages=self.messages, **options)
        self.messages.append(response.choices[0].message.model_dump(exclude_none=True))
        return self


@contextlib.contextmanager
def chat_about(helper, request):
    with otel_agent.chat(helper):
        otel_agent.annotate(user_message=request)
        yield


def runaway(agent, greps=12):
    """Play one healthy request, and then one that searches again and again without a result."""
    agent.user("what does the config say")
    agent.use("read_file", {"path": "app.toml"}, "port = 1")
    agent.answer("Port 1.")
    agent.user("why is the test flaky")
    for number in range(greps):
        agent.use("grep", {"pattern": f"flaky{number}"}, [])
    return agent.answer("I could not find it.")


class TextAgent(Agent):
    """An agent without tools. It reads each reply, and sends the result as a user's message."""

    def step(self, reply, result, **fields):
        return self.answer(reply, **fields).user(result)

    def shell(self, command, output="", code=0):
        reply = f"I will look at this next.\n\n```bash\n{command}\n```"
        return self.step(reply, f"<returncode>{code}</returncode>\n<output>\n{output}\n</output>")
