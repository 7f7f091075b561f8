"""Stands in for a model, so that the tutorial needs no key.

It searches until it finds something, or gives up. `python model.py COMMAND` serves it on this
machine, and runs a command with OPENAI_BASE_URL set to it.
"""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2

GUESSES = [
    f"{thing} {word}"
    for thing in ("battery", "e-bike battery", "lithium cell", "charger", "electric parts")
    for word in ("warranty", "guarantee", "coverage", "claim")
]


def scripted_answer(request: httpx2.Request) -> httpx2.Response:
    system, question, *rest = json.loads(request.content)["messages"]
    results = [json.loads(message["content"]) for message in rest if message["role"] == "tool"]
    queries = GUESSES if "battery" in question["content"] else ["free"]
    if "title case" in system["content"].lower():
        queries = ["Battery Warranty" if "battery" in question["content"] else "Returns"]
    message = {"role": "assistant", "content": "Sorry, I could not find that."}
    if results and results[-1]:
        message["content"] = results[-1][0]
    elif len(results) < len(queries):
        function = {
            "name": "search_help",
            "arguments": json.dumps({"query": queries[len(results)]}),
        }
        message |= {
            "content": None,
            "tool_calls": [{"id": f"c{len(rest)}", "type": "function", "function": function}],
        }
    usage = {"prompt_tokens": 2000 + 60 * len(results), "completion_tokens": 40}
    return httpx2.Response(
        200, json={"model": "gpt-5", "choices": [{"message": message}], "usage": usage}
    )


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        answer = scripted_answer(httpx2.Request("POST", self.path, content=body))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(answer.content)

    def log_message(self, *_: object) -> None:
        pass


if __name__ == "__main__":
    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ["OPENAI_BASE_URL"] = f"http://127.0.0.1:{server.server_port}/v1"
    os.environ["OPENAI_API_KEY"] = "none"
    sys.exit(subprocess.run(sys.argv[1:]).returncode)
