"""The real Claude Code and Codex, from npm, which talk to a scripted model on loopback."""

import itertools
import json
import os
import shutil
import subprocess
from pathlib import Path

from support.processes import missing_service
from support.replies import Reply

PACKAGES = ["@anthropic-ai/claude-code@2.1.358", "@openai/codex@0.177.3"]
FAILING_COMMAND = "echo broken; exit 3"
# Whatever is not for the scripted model goes to a port of this machine on which nothing listens.
_NOWHERE_ELSE = {
    **dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"], "http://127.0.0.1:1"),
    "NO_PROXY": "127.0.0.1,localhost",
}
_CODEX_CONFIG = """
model = "gpt-5"
model_provider = "scripted"
check_for_update_on_startup = false

[analytics]
enabled = false

[model_providers.scripted]
name = "scripted"
base_url = "{url}/v1"
wire_api = "responses"
env_key = "SCRIPTED_KEY"
request_max_retries = 0
stream_max_retries = 0
"""


def install(folder):
    """Install both, and return the folder of their commands."""
    if not shutil.which("npm"):
        missing_service("npm is not on PATH")
    options = ["--silent", "--no-audit", "--no-fund", "--no-package-lock", "--prefix", folder]
    subprocess.run(["npm", "install", *options, *PACKAGES], check=True)
    return Path(folder, "node_modules", ".bin")


def claude_variables(url):
    """Return the variables by which Claude Code talks to this address, and to no other."""
    return _NOWHERE_ELSE | {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "scripted",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_MAX_RETRIES": "0",
    }


def claudes_next_step(messages):
    """Run a command that fails, and then a sub-agent that runs one of its own."""
    results = messages.count('"tool_result"')
    if "And again" in messages:
        return "Again."
    if "Fix the build" not in messages:
        return "Two files." if results else ("Bash", {"command": "echo a b"})
    delegation = {"description": "count", "prompt": "Count the files"}
    delegation |= {"subagent_type": "general-purpose", "run_in_background": False}
    return [("Bash", {"command": FAILING_COMMAND}), ("Agent", delegation), "Fixed."][results]


class ScriptedModel:
    """Answers each request by a function of its text, with usage that differs from call to call."""

    def __init__(self, provider, next_step):
        """`next_step` gets a request's messages as JSON, and returns a text or a (tool, input)."""
        self._next_step = next_step
        self._numbers = itertools.count(1)
        self.replies = []
        provider.model = self._answer
        self.url = provider.serve()

    def _answer(self, request):
        number = next(self._numbers)
        step = self._next_step(json.dumps(request.get("messages") or request["input"]))
        reply = Reply(id=f"msg_{number}", input=20_000 + 100 * number, cached=15_000, output=number)
        if isinstance(step, str):
            reply.text = step
        else:
            reply.text = ""
            reply.tools = [(f"call_{number}", *step)]
        self.replies.append(reply)
        return reply


class CodingAgents:
    """Runs the agents with an empty home folder, in a project folder of their own."""

    def __init__(self, commands, folder):
        self._commands = commands
        self.home = folder / "home"
        self.project = folder / "project"
        (self.home / ".codex").mkdir(parents=True)
        self.project.mkdir()

    def claude(self, url, prompt, *options):
        """Run Claude Code on one prompt, and return what it prints as JSON."""
        variables = claude_variables(url)
        options = ["--model", "claude-sonnet-4-5", "--output-format", "json", *options]
        printed = self._run("claude", "-p", prompt, *options, "--allowedTools", "Bash", **variables)
        return json.loads(printed)

    def codex(self, url, *arguments):
        """Run `codex exec`, and return what it prints."""
        (self.home / ".codex" / "config.toml").write_text(_CODEX_CONFIG.format(url=url))
        options = ["--skip-git-repo-check", "--sandbox", "danger-full-access"]
        return self._run("codex", "exec", *options, *arguments, SCRIPTED_KEY="scripted")

    def _run(self, name, *arguments, **variables):
        environment = {"PATH": os.environ["PATH"], "HOME": str(self.home)}
        done = subprocess.run(
            [self._commands / name, *arguments],
            cwd=self.project,
            env=environment | _NOWHERE_ELSE | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.stdout or done.returncode, done.stderr
        return done.stdout
