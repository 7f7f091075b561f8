"""We live in other people's environments: we replace nothing there, and work with the oldest that we allow."""

import json
import os
import re
import shutil
import tomllib
import venv
from pathlib import Path

import pytest

from otel_agent.base.installation import how_to_install
from support import manual
from support.processes import CALL, ROOT, run, script
from support.store import Store
from support.web import serve

pytestmark = pytest.mark.timeout(1800)

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

# OpenTelemetry's releases of the past year, as programs have them: the API alone, the SDK, or an exporter too
OPENTELEMETRY_HOSTS = [
    "opentelemetry-api==1.39.0 protobuf==5.29.*",
    "opentelemetry-exporter-otlp==1.40.* protobuf==5.29.*",
    "opentelemetry-sdk==1.41.* protobuf==5.29.*",
    "opentelemetry-exporter-otlp-proto-http==1.42.* protobuf==5.29.*",
    "opentelemetry-api==1.43.* protobuf==5.29.*",
    "opentelemetry-exporter-otlp==1.44.* protobuf==5.29.*",
    "opentelemetry-sdk==1.45.* protobuf==5.29.*",
    "opentelemetry-sdk==1.46.* protobuf==5.29.*",
]
# A web application of early 2024, without its pydantic
WEB_HOST = ["fastapi==0.110.0", "uvicorn==0.27.0", "click==8.1.7", "anyio==4.3.0", "idna==3.6"]

# The TestClient of the oldest starlette needs this httpx, and the oldest httpx2 decodes zstd only with zstandard.
FOR_THE_TESTS = """aiohttp anthropic boto3 brotli fastapi==0.110.0 google-genai groq httpx==0.27.* ollama openai
opentelemetry-propagator-b3==1.39.0 playwright pytest pytest-timeout zstandard"""
# Mistral's SDK asks for newer OpenTelemetry packages than it needs. Google's protos must load under protobuf 5.26.
FOR_THE_TESTS_WITHOUT_DEPENDENCIES = (
    "mistralai>=3 eval-type-backport jsonpath-python googleapis-common-protos==1.65.0"
)
# Their frameworks and instrumentations ask for newer versions, or they have only slow tests.
NEED_MORE = (
    "capture/test_frameworks",
    "capture/test_alongside_others",
    "capture/test_cohere",
    "capture/test_agents_as_built",
    "capture/test_replayed_frameworks",
    "receiver/test_senders",
    "web/test_mcp",
)

WEB_APPLICATION = """
import threading
import time
import urllib.request

import fastapi
import uvicorn

import otel_agent

otel_agent.init()
app = fastapi.FastAPI()
app.mount("/traces", otel_agent.evals_app(guarded_elsewhere=True))

@app.get("/ask")
def ask(question: str) -> dict[str, bool]:
    call(question)
    return {"recorded": otel_agent.flush(60)}

server = uvicorn.Server(uvicorn.Config(app, port=0, log_level="warning"))
threading.Thread(target=server.run, daemon=True).start()
while not server.started:
    time.sleep(0.05)
port = server.servers[0].sockets[0].getsockname()[1]
for path in ("/ask?question=is-it-in-stock", "/traces/"):
    print(urllib.request.urlopen(f"http://127.0.0.1:{port}{path}").read().decode())
"""


def install_command():
    """Read the command from the README, as a newcomer copies it."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    (command,) = (block for block in blocks if "pip install" in block)
    return command


class Host:
    """A program's virtual environment, with a clone of otel-agent beside it."""

    def __init__(self):
        venv.create("env", with_pip=True)
        self.python = Path("env/bin/python").absolute()
        self.clone = Path("clone").absolute()
        for folder in ("src", "exporters"):
            shutil.copytree(
                ROOT / folder, self.clone / folder, ignore=shutil.ignore_patterns("__pycache__")
            )
        for name in ("pyproject.toml", "README.md", "LICENSE", "otel_agent.pth"):
            shutil.copy(ROOT / name, self.clone)
        self.variables = {
            "PATH": f"{self.python.parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(
                ROOT / "tests" / "support" / "in_children"
            ),  # and not a checkout of otel-agent
            "PIP_COMPILE": "0",
        }

    def pip(self, *arguments):
        return run(self.python, "-m", "pip", *arguments, **self.variables).stdout

    def packages(self):
        """Map each installed package to its version, and to where it came from if that is no index."""
        installed = json.loads(self.pip("inspect"))["installed"]
        return {
            one["metadata"]["name"]: (one["metadata"]["version"], one.get("direct_url"))
            for one in installed
        }

    def install_as_the_readme_says(self, status=0):
        return run(
            "sh", "-c", f'cd "$0"\n{install_command()}', self.clone, status=status, **self.variables
        )


def release_of(packages, name):
    """Return a package's major and minor version, such as ["1", "39"]."""
    version, _ = packages[name]
    return version.split(".")[:2]


def small_project(name):
    folder = Path(name).absolute()
    folder.mkdir()
    (folder / f"{name}.py").touch()
    (folder / "pyproject.toml").write_text(
        '[build-system]\nrequires = ["flit_core"]\nbuild-backend = "flit_core.buildapi"\n'
        f'[project]\nname = "{name}"\nversion = "1.0+ours"\ndescription = "A package that no index has."\n'
    )
    return folder


def install_packages_from_no_index(host):
    """Install an editable package, one from git, and one that we need from a file which is then gone, as in conda."""
    repository = small_project("billing")
    git = ("git", "-C", repository, "-c", "user.name=Test", "-c", "user.email=test@example.com")
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message", "Start")
    host.pip("download", "--no-deps", "--dest", "wheels", "wcwidth==0.2.13")
    (wheel,) = Path("wheels").glob("*.whl")
    host.pip("install", "--editable", small_project("shop"), f"git+{repository.as_uri()}", wheel)
    wheel.unlink()


@pytest.mark.slow
def test_an_old_web_application_keeps_its_packages_through_an_install_and_an_upgrade():
    host = Host()
    host.pip("install", *WEB_HOST, "pydantic==2.10.*", "typing-extensions==4.12.2", "h11==0.16.0")
    install_packages_from_no_index(host)
    before = host.packages()
    project = (ROOT / "pyproject.toml").read_text()
    (host.clone / "pyproject.toml").write_text(
        project.replace(f'"{PROJECT["version"]}"', '"0.0.1"', 1)
    )

    host.install_as_the_readme_says()

    with_older = host.packages()
    assert with_older.pop("otel-agent")[0] == "0.0.1"
    assert before.items() <= with_older.items()

    (host.clone / "pyproject.toml").write_text(project)
    host.install_as_the_readme_says()

    with_newer = host.packages()
    assert with_newer.pop("otel-agent")[0] == PROJECT["version"]
    assert with_newer == with_older
    host.pip("check")

    done = run(
        host.python, script(CALL, WEB_APPLICATION), OTEL_AGENT_DB="web.sqlite", **host.variables
    )

    answer, page = done.stdout.split("\n", 1)
    assert done.stderr == ""
    assert answer == '{"recorded":true}'
    assert "is-it-in-stock" in page
    assert Store("web.sqlite").only_chat().total_tokens == 120


@pytest.mark.slow
def test_beside_protobuf_4_the_install_fails_and_changes_nothing():
    host = Host()
    host.pip("install", "opentelemetry-api==1.39.0", "protobuf==4.25.*")
    before = host.packages()

    done = host.install_as_the_readme_says(status=1)

    assert "ResolutionImpossible" in done.stderr
    assert "(constraint) protobuf==4.25." in done.stdout
    assert host.packages() == before


@pytest.mark.slow
def test_beside_pydantic_1_the_install_fails_and_changes_nothing():
    host = Host()
    host.pip("install", *WEB_HOST, "pydantic==1.10.*")
    before = host.packages()

    done = host.install_as_the_readme_says(status=1)

    assert "ResolutionImpossible" in done.stderr
    assert "(constraint) pydantic==1.10." in done.stdout
    assert host.packages() == before
    run(host.python, "-c", "import fastapi; fastapi.FastAPI()", **host.variables)


def test_the_manual_and_the_messages_install_only_as_the_readme_does():
    readme_command = " ".join(install_command().split())
    without_target = readme_command.removesuffix(" .")
    for page in manual.PAGES:
        text = " ".join(page.read_text("utf-8").split())
        assert text.count("pip install") == text.count(without_target), page
    assert how_to_install("mcp").endswith(f"{without_target} '.[mcp]'")


@pytest.mark.slow
def test_beside_opentelemetry_and_an_older_protobuf_nothing_is_upgraded_and_spans_go_out_and_in():
    host = Host()
    for number, requirements in enumerate(OPENTELEMETRY_HOSTS):
        prefixes = ("opentelemetry", "otel", "googleapis")
        earlier = [name for name in host.packages() if name.startswith(prefixes)]
        if earlier:
            host.pip("uninstall", "--yes", *earlier)
        host.pip("install", *requirements.split())
        before = host.packages()

        host.install_as_the_readme_says()

        after = host.packages()
        assert before.items() <= after.items(), requirements
        exporter_release = release_of(after, "opentelemetry-exporter-otlp")
        assert exporter_release == release_of(after, "opentelemetry-api"), requirements
        host.pip("check")
        received = f"{number}.sqlite"
        with serve(
            "--db",
            received,
            command=(host.python.with_name("otel-agent"), "serve"),
            **host.variables,
        ) as url:
            # At exit it would wait only briefly, and this server has yet to compile its code.
            program = script(CALL, "import otel_agent; call(); assert otel_agent.flush(60)")
            settings = {
                "OTEL_AGENT_ENABLED": "1",
                "OTEL_AGENT_DB": "none",
                "OTEL_EXPORTER_OTLP_ENDPOINT": url,
            }
            done = run(host.python, program, **settings, **host.variables)
        assert done.stderr == "", requirements
        assert Store(received).only_chat().total_tokens == 120, requirements


@pytest.mark.slow
def test_the_quick_tests_pass_with_every_lower_bound():
    needed = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["postgres"]]
    oldest = [requirement.replace(">=", "==", 1) for requirement in needed]
    host = Host()

    # The providers' SDKs ask for newer versions than we do, so they come first. pip then warns, and downgrades.
    host.pip("install", *FOR_THE_TESTS.split())
    host.pip("install", *oldest, "--editable", ROOT)
    host.pip("install", "--no-deps", *FOR_THE_TESTS_WITHOUT_DEPENDENCIES.split())

    left_out = [f"--ignore={ROOT}/tests/{name}.py" for name in NEED_MORE]
    options = ["-q", "-m", "not slow", "-p", "no:cacheprovider", *left_out]
    run(host.python, "-m", "pytest", ROOT / "tests", *options, PYTHONPATH="")
