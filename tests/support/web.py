"""The server, in this process and as a real one."""

import contextlib
import html
import re

from starlette.testclient import TestClient

import otel_agent
from support.processes import BIN, until_ctrl_c


class Site(TestClient):
    def request(self, *arguments, **options):
        assert otel_agent.flush()
        return super().request(*arguments, **options)

    def data(self, path, **query):
        response = self.get(f"/evals/api{path}", params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def words(self, path, code=200, **query):
        """What a page says."""
        response = self.get(f"/evals{path}", params=query)
        assert response.status_code == code, response.text
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", response.text)).split())

    def requests(self, **query):
        return [chat["user_message"] for chat in self.data("/chats", **query)["chats"]]

    def chat(self, request, **query):
        (chat,) = (chat for chat in self.data("/chats")["chats"] if chat["user_message"] == request)
        return self.data(f"/chats/{chat['id']}", **query)


def outline(steps):
    """The labels of a waterfall, with folds closed."""
    return [
        {step["label"]: outline(step["steps"])}
        if step.get("steps") and step["kind"] != "fold"
        else step["label"]
        for step in steps
    ]


@contextlib.contextmanager
def serve(*arguments, command=(BIN / "otel-agent", "serve"), **variables):
    with until_ctrl_c(*command, "--port", "0", *arguments, **variables) as process:
        yield next(
            line.split()[1] for line in process.stdout if line.startswith("Serving ")
        ).removesuffix("/evals")


@contextlib.contextmanager
def proxy(*arguments, **variables):
    with until_ctrl_c(
        BIN / "otel-agent", "proxy", "--port", "0", *arguments, **variables
    ) as process:
        yield process.stdout.readline().split()[-1]
