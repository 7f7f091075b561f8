"""The server, in this process and as a real one."""

import contextlib
import html
import re

from starlette.testclient import TestClient

import otel_agent
from support.agent import chat_about
from support.flushing import flush
from support.processes import BIN, until_ctrl_c


class Site(TestClient):
    """A client of our pages, which waits until all spans are stored before it asks."""

    def request(self, *arguments, **options):
        flush()
        return super().request(*arguments, **options)

    def data(self, path, **query):
        """Return the decoded answer of a JSON route."""
        response = self.get(f"/evals/api{path}", params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def words(self, path, code=200, **query):
        """Return the text of a page, without its tags."""
        response = self.get(f"/evals{path}", params=query)
        assert response.status_code == code, response.text
        without_tags = re.sub("<[^>]*>", " ", response.text)
        return " ".join(html.unescape(without_tags).split())

    def requests(self, **query):
        """Return the user's message of each listed chat."""
        return [chat["user_message"] for chat in self.data("/chats", **query)["chats"]]

    def chat(self, request, **query):
        """Return the data of the page of the only chat with this user's message."""
        (chat,) = (chat for chat in self.data("/chats")["chats"] if chat["user_message"] == request)
        return self.data(f"/chats/{chat['id']}", **query)


def record(*requests, helper="shop"):
    """Store a chat with one call for each message."""
    for request in requests:
        with chat_about(helper, request):
            otel_agent.record_call("gpt-5", input_tokens=100, output_tokens=20)
    assert otel_agent.flush(60)


def outline(steps):
    """Return the labels of a waterfall, nested as its steps are, with folds closed."""
    labels = []
    for step in steps:
        if step.get("steps") and step["kind"] != "fold":
            labels.append({step["label"]: outline(step["steps"])})
        else:
            labels.append(step["label"])
    return labels


@contextlib.contextmanager
def serve(*arguments, command=(BIN / "otel-agent", "serve"), **variables):
    """Run a real server on a free port, and yield its URL."""
    with until_ctrl_c(*command, "--port", "0", *arguments, **variables) as process:
        announcement = next(line for line in process.stdout if line.startswith("Serving "))
        yield announcement.split()[1].removesuffix("/evals")


@contextlib.contextmanager
def proxy(*arguments, **variables):
    """Run a real proxy on a free port, and yield its URL."""
    command = (BIN / "otel-agent", "proxy", "--port", "0", *arguments)
    with until_ctrl_c(*command, **variables) as process:
        yield process.stdout.readline().split()[-1]
