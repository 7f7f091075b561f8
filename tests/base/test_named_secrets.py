"""A value is redacted when its name says that it is a secret. Code and settings that only look alike are kept."""

import json
import random
import re

import pytest
from secret_samples import GENERATED, HARMLESS, PASSWORDS, WITH_A_KEY, WITH_A_PASSWORD

import otel_agent
from otel_agent.base.redaction import Redactor, streams
from otel_agent.protocols import for_path
from otel_agent.protocols.reader import read_response
from support.provider import HELLO, WITH_USAGE

MARKER = "[REDACTED:named-secret]"
LINE_PREFIXES = [
    "",
    "12:",
    "conf/app.env:12:",
    "conf/app.env-12-",
    "     7\t",
    "  7→",
    "+",
    "-",
    "> ",
]


def behind(prefix, text, newline="\n"):
    return "".join(prefix + line + newline for line in text.split("\n"))


def in_json(text):
    return json.dumps({"output": text, "code": 0})


def stream_of(pieces):
    return b"".join(
        b"data: " + json.dumps({"delta": {"text": piece}}).encode() + b"\n\n" for piece in pieces
    )


def text_of(stream):
    return "".join(
        json.loads(event[6:])["delta"]["text"] for event in stream.split(b"\n\n") if event
    )


def assert_redacted(form, secret):
    redactor = Redactor()
    texts = [form, *(behind(prefix, form) for prefix in LINE_PREFIXES), behind("", form, "\r\n")]
    for text in [*texts, in_json(form), in_json(in_json(form))]:
        text = text.replace(r"\\u00a7", "§").replace(r"\u00a7", "§")
        given = text.replace("§", secret)
        expected = text.replace("§", MARKER)
        assert redactor.text(given) == expected
        assert json.loads(redactor.body(json.dumps([given]).encode())) == [expected]


@pytest.mark.parametrize("syntax", WITH_A_PASSWORD)
def test_a_password_is_redacted(syntax):
    for password in PASSWORDS:
        assert_redacted(WITH_A_PASSWORD[syntax], password)


@pytest.mark.parametrize("syntax", WITH_A_KEY)
def test_a_key_is_redacted(syntax):
    for key in (GENERATED, "wJalrXUtnFEMI/K7MDENG+bPxRfiCY==", "qHzRkTbWmXpLvNcD", GENERATED * 200):
        assert_redacted(WITH_A_KEY[syntax], key)


@pytest.mark.parametrize(
    ("form", "secret"),
    [
        ('DB_PASSWORD="§"', "correct horse battery staple"),
        ("password: §", "correct horse battery staple"),
        ("{'password': '§'}", "blue, green; 7 # red"),
        ('{"password": "§", "a": 1}', r"it\"s m1ne\\"),
        ('password = "§"', "this is my long password"),
        ("export API_KEY='§'", "+dSZAvbTNXyL4ZFqPJ+X4Vx2J8"),
        ("db:\n  password: §", "super_secret_pw"),
        ("INFO connecting password=§", "swordfish"),
        ('requests.get(url, auth=("ann", "§"))', "swordfish"),
        ("DB_PASSWORD=§", "a;b=c,d'e"),
        ("password: §", "20241231"),
        ("Uid=sa;Pwd={§};Database=shop", "a;b=c 1"),
        ("User Id=sa;Password=§;Database=shop", "blue moon"),
        ("<password><![CDATA[§]]></password>", "a<b>c1"),
        ('curl --user "me:§" host', "blue moon"),
        ('{"client_secret": "§', GENERATED),
    ],
)
def test_spaces_and_punctuation_belong_to_the_secret(form, secret):
    assert Redactor().text(form.replace("§", secret)) == form.replace("§", MARKER)


@pytest.mark.parametrize("text", HARMLESS)
def test_what_only_looks_like_a_secret_is_kept(text):
    for given in (text, behind("12:", text), behind("+", text), in_json(text), repr([text])):
        assert Redactor().text(given) == given
        assert Redactor().body(json.dumps([given]).encode()) == json.dumps([given]).encode()


@pytest.mark.parametrize("password", ["p@ss", "a/b+c", "p@ss/w0rd@1", "a#b?c1", "x[1]y"])
@pytest.mark.parametrize(
    "url",
    [
        "postgresql://app:§@db/shop",
        "https://me@corp.com:§@git.example.com/@team/x?to=a@b.c",
        "redis://:§@h:6379",
    ],
)
def test_a_password_in_a_url(url, password):
    assert Redactor().text(url.replace("§", password)) == url.replace(
        "§", "[REDACTED:url-password]"
    )


@pytest.mark.parametrize("prefix", LINE_PREFIXES)
def test_a_pgp_key(prefix):
    lines = [
        "Version: GnuPG v2.0 (GNU/Linux)",
        "Comment: Ann's key <ann@example.com>",
        "",
        GENERATED,
        "=a1B2",
    ]
    label = "PGP PRIVATE " + "KEY BLOCK"
    key = "\n".join([f"-----BEGIN {label}-----", *lines, f"-----END {label}-----"])

    assert Redactor().text(behind(prefix, key)) == prefix + "[REDACTED:private-key]\n"
    assert Redactor().text(key.partition("=")[0]) == "[REDACTED:private-key]"


def test_the_fields_of_a_tools_arguments_and_result(store):
    @otel_agent.traced_tool
    def log_in(user, password):
        return {
            "access_token": GENERATED,
            "next_page_token": GENERATED,
            "env": [{"value": "hunter2", "name": "DB_PW"}],
        }

    with otel_agent.chat():
        log_in("ann", password="swordfish")

    tool = store.only_tool()
    assert json.loads(tool.args_json) == {"user": "ann", "password": MARKER}
    assert json.loads(tool.result_json) == {
        "access_token": MARKER,
        "next_page_token": GENERATED,
        "env": [{"value": MARKER, "name": "DB_PW"}],
    }


def test_a_password_that_is_a_number():
    given = {"password": 20241231, "arguments": '{"password": 20241231}'}

    redacted = json.loads(Redactor().body(json.dumps(given).encode()))

    assert redacted == {"password": MARKER, "arguments": f'{{"password": "{MARKER}"}}'}


def test_the_fields_of_plain_data():
    given = {"db": {"password": "swordfish", "port": 5432}, "argv": ("--token", GENERATED)}

    assert Redactor().value(given) == {
        "db": {"password": MARKER, "port": 5432},
        "argv": ["--token", MARKER],
    }


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_a_streamed_reply(provider, store, path):
    provider.reply(
        "Start postgres with\nDB_PASSWORD=postgres\n",
        tools=[("t", "log_in", {"password": "swordfish"})],
    )

    provider.http().post(
        f"http://model.invalid{path}", json={"model": "gpt-5", "messages": [HELLO], **WITH_USAGE}
    )

    stored = read_response(for_path(path), store.bodies(store.only_call())[1])
    assert stored.text == f"Start postgres with\nDB_PASSWORD={MARKER}\n"
    assert json.loads(stored.tool_requests[0].arguments) == {"password": MARKER}


def test_a_piece_of_a_stream_is_not_judged_by_itself():
    pieces = ["password = requ", "est.form[name]"]

    assert Redactor().stream(stream_of(pieces), ["".join(pieces)]) == stream_of(pieces)


def test_a_stream_with_too_many_secrets_is_withheld():
    lines = [f"DB_PASSWORD=hunter{number}\n" for number in range(streams.MAX_SEARCHES + 1)]

    assert Redactor().stream(stream_of(lines), ["".join(lines)]) is None


def test_the_variables_of_the_process(monkeypatch):
    secret = {"DB_PASSWORD": "hunter2-blue", "GITHUB_TOKEN": "a1b2c3d4e5", "MAPS_KEY": GENERATED}
    harmless = {
        "TOKEN_URL": "login/v2/1",
        "PWD": "/Data/v1/x2",
        "ADMIN_PASSWORD": "postgres",
        "SORT_KEY": "a1-b2-c3",
    }
    urls = {
        "DATABASE_URL": "postgresql://app:p%40ss-w0rd@db/shop",
        "STORAGE": "Name=shop;AccountKey=k1k2k3k4k5",
    }
    for name, value in (secret | harmless | urls).items():
        monkeypatch.setenv(name, value)

    redactor = Redactor().learn_environment()

    for value in [*secret.values(), "p@ss-w0rd", "k1k2k3k4k5"]:
        assert redactor.text(f"it is {value}.") == "it is [REDACTED:credential]."
    for value in harmless.values():
        assert redactor.text(value) == value


def test_a_variable_that_is_loaded_after_the_first_call(provider, store, monkeypatch):
    provider.ask()
    monkeypatch.setenv("LATE_PASSWORD", GENERATED)

    provider.ask(f"it is {GENERATED}")

    assert GENERATED.encode() not in store.every_byte()


def test_no_pattern_redacts_a_marker():
    redactor = Redactor(
        {"shout": re.compile(r"[A-Z]{8}"), "pin": re.compile(r"pin (?P<secret>\S+)")}
    )
    text = f"pin [REDACTED:pin] password={MARKER} [REDACTED:credential]: {GENERATED}"

    assert redactor.text(text) == text


def test_any_mix_of_lines_loses_its_secrets_and_nothing_else():
    chance = random.Random(10)
    redactor = Redactor()
    # A Secret's manifest takes in the lines after it.
    forms = [form for form in WITH_A_PASSWORD.values() if "Secret" not in form]
    harmless = [text for text in HARMLESS if "Secret" not in text]
    for _ in range(150):
        parts = chance.sample(forms, 2) + chance.sample(harmless, 2)
        chance.shuffle(parts)
        form = behind(
            chance.choice(LINE_PREFIXES), "\n\n".join(parts), chance.choice(["\n", "\r\n"])
        )
        given = form.replace("§", chance.choice([GENERATED[::-1], "hunter2", "p@ss/w0rd!"]))
        expected = form.replace("§", MARKER)
        cuts = sorted(chance.sample(range(len(given)), 8))
        pieces = [given[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]

        assert redactor.text(given) == expected
        assert redactor.text(expected) == expected
        assert text_of(redactor.stream(stream_of(pieces), [given])) == expected


def test_any_json_stays_valid_and_is_redacted_only_once():
    chance = random.Random(11)
    redactor = Redactor()
    atoms = [
        "password",
        "DB_TOKEN",
        "--token",
        "=",
        ": ",
        '"',
        "'",
        "\\",
        "\n",
        " ",
        ",",
        "<",
        ">",
        "é",
        GENERATED,
    ]
    for _ in range(1000):
        key, first, second = (
            "".join(chance.choices(atoms, k=chance.randrange(1, 7))) for _ in range(3)
        )
        arguments = json.dumps({key: first, "list": [second, key]})

        body = redactor.body(json.dumps({key: first, "arguments": arguments}).encode())

        assert len(json.loads(json.loads(body)["arguments"])["list"]) == 2
        assert redactor.body(body) == body


def test_an_attribute_with_a_secrets_name_is_not_exported(application, default_store):
    otel_agent.init(tracer_provider=application)

    with otel_agent.chat():
        otel_agent.annotate(db_password="Zq8vN2xLk4Tr", customer="acme")

    attributes = application.spans()[0].attributes
    assert attributes["db_password"] == "[REDACTED:named-secret]"
    assert attributes["customer"] == "acme"
