"""Conditions on chats, as `--where` and the pages' filters give them."""

import math
import operator
import re
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from otel_agent.base.pseudonyms import spellings
from otel_agent.protocols import lenient_json
from otel_agent.rules.budget_rules import ATTRIBUTE_PREFIX
from otel_agent.spans import CHAT_FIELDS
from otel_agent.store.db import liveness
from otel_agent.store.db.rows import as_text
from otel_agent.store.db.schema import llm_calls, llm_chats, scores, tool_calls
from otel_agent.store.db.statements import is_postgres
from otel_agent.store.read.ra_h import CHAT_STATUS, NO_SESSION, in_sessions
from otel_agent.store.scores import IS_ABOUT_THE_CHAT, IS_CURRENT

_chats = llm_chats.c
_calls = llm_calls.c
_tools = tool_calls.c

# What chats can be grouped and filtered by, besides `attr:NAME`
FIELDS = {
    field.keyword: _chats[field.column]
    for field in CHAT_FIELDS
    if field.keyword and field.kind is str
}
FIELDS |= {"agent": _chats.helper_name, "model": _chats.model, "session": _chats.session_id}
SCORE = "score:"
# Whether a scenario, a replay or a rerun made a chat. Older formats do not mark a replay's chats.
IS_A_TEST = sa.or_(
    sa.func.coalesce(_chats.scenario_id, "") != "",
    _chats.trial.is_not(None),
    sa.func.coalesce(_chats.replayed_calls == _chats.llm_calls_count, sa.false()),
)
CALL_MODEL = sa.func.coalesce(_calls.response_model, _calls.request_model)

_COMPARISONS = {
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
}
# As in `customer=acme` or `score:helpful >= 0.5`
_CONDITION = re.compile(
    r"\s*(?P<name>[^=<>!]*[^=<>!:\s])\s*(?P<comparison>==?|[<>]=?)\s*(?P<value>.*?)\s*", re.DOTALL
)


class Condition(Struct, frozen=True):
    """A test of one field, attribute or score of a chat."""

    name: str
    value: str  # empty for chats that have none
    comparison: str = "="

    @staticmethod
    def parse(given: str) -> "Condition":
        """Read a condition such as `user=ann`. Raises ValueError."""
        match = _CONDITION.fullmatch(as_text(given) or "")
        if not match:
            examples = "customer=acme, user=ann or score:thumbs=0"
            raise ValueError(f'"{given[:60]}" is not NAME=VALUE, such as {examples}')
        name = match["name"]
        if name in ("user_id", "user.id"):
            name = "user"
        comparison = match["comparison"].replace("==", "=")
        is_numeric_score = name.startswith(SCORE) and _number(match["value"]) is not None
        if comparison != "=" and not is_numeric_score:
            example = f"score:helpful{comparison}0.5"
            raise ValueError(f"{comparison} compares only a score with a number, as in {example}")
        return Condition(name, _unquoted(match["value"]), comparison)

    def __str__(self) -> str:
        """Write it so that `parse` reads the same condition."""
        value = self.value
        if value != value.strip() or value.startswith(("=", '"')) or not value.isprintable():
            value = lenient_json.encode(value)
        return f"{self.name}{self.comparison}{value}"

    def holds(self, connection: sa.Connection) -> sa.ColumnElement[bool]:
        """Return the condition in SQL, over `llm_chats`."""
        if self.name.startswith(SCORE):
            return self._score_matches()
        if self.name == "status":
            return status_now(connection) == self.value
        if self.name in ("tool", "failed_tool"):
            return self._ran_the_tool()
        if self.name == "session":
            return in_sessions(llm_chats, spellings(self.value or NO_SESSION))

        column = value_of(connection, self.name)
        if not self.value:
            return sa.func.coalesce(column, "") == ""
        if self.name == "model":
            return sa.or_(column == self.value, _chats.id.in_(_chats_that_also_used(self.value)))
        if self.value in ("True", "False"):  # as Python spells what JSON has in lower case
            return column.in_([self.value, self.value.lower()])
        return column.in_(spellings(self.value))

    def _ran_the_tool(self) -> sa.ColumnElement[bool]:
        runs = sa.select(_tools.parent_span_id).where(_tools.tool_name == self.value)
        if self.name == "failed_tool":
            runs = runs.where(_tools.success == 0)
        return _chats.span_id.in_(runs)

    def _score_matches(self) -> sa.ColumnElement[bool]:
        has_the_name = scores.c.name == self.name.removeprefix(SCORE).strip()
        rated = (
            sa.select(_chats.id).where(has_the_name, IS_ABOUT_THE_CHAT, IS_CURRENT).correlate(None)
        )
        if not self.value:
            return _chats.id.not_in(rated)
        alternatives = []
        if self.comparison == "=":
            alternatives.append(scores.c.label == self.value)
        number = _number(self.value)
        if number is not None:
            alternatives.append(_COMPARISONS[self.comparison](scores.c.value, number))
        return _chats.id.in_(rated.where(sa.or_(*alternatives)))


def _unquoted(value: str) -> str:
    """Return the text in double quotes, which may have JSON's escapes. Other values stay."""
    text = as_text(lenient_json.decode(value)) if value.startswith('"') else None
    return value if text is None else text


def _number(value: str) -> float | None:
    """Return the finite number that a text spells. True is 1 and false is 0."""
    try:
        number = float({"true": "1", "false": "0"}.get(value.lower(), value))
    except ValueError:
        return None
    if not math.isfinite(number):
        return None
    return number


def _chats_that_also_used(model: str) -> Any:
    """Select the ids of the chats with several models, of which this is one."""
    mixed = llm_chats.alias("mixed").c
    called_it = sa.exists().where(_calls.chat_span_id == mixed.span_id, CALL_MODEL.in_([model]))
    # A parameter in place of the 1 would not use the index.
    return sa.select(mixed.id).where(mixed.models_count > sa.literal_column("1"), called_it)


def value_of(connection: sa.Connection, name: str) -> sa.ColumnElement[Any]:
    """Return a chat's field or attribute, as text."""
    if name in FIELDS:
        return FIELDS[name]
    attribute = name.removeprefix(ATTRIBUTE_PREFIX)
    read = _attribute_in_postgres if is_postgres(connection) else _attribute_in_sqlite
    return sa.func.nullif(read(attribute), "")  # a condition cannot tell an empty one from none


def _attribute_in_postgres(name: str) -> sa.ColumnElement[Any]:
    # PostgreSQL cannot read a NUL out of JSON.
    readable = sa.func.replace(_chats.attributes_json, r"\u0000", r"\u2400")
    value = sa.func.json_extract_path_text(
        sa.func.otel_agent_json(readable), sa.cast(name, sa.Text)
    )
    return sa.case((_chats.attributes_json.is_not(None), value))


def _attribute_in_sqlite(name: str) -> sa.ColumnElement[Any]:
    item = sa.func.json_each(_chats.attributes_json).table_valued("key", "value", "type").c
    is_boolean = item.type.in_(["true", "false"])
    spelled = sa.case((is_boolean, item.type), else_=sa.cast(item.value, sa.Text))
    value = sa.select(spelled).where(item.key == name).scalar_subquery()
    return sa.case((sa.func.json_valid(_chats.attributes_json) == 1, value))


def status_now(connection: sa.Connection) -> sa.ColumnElement[str]:
    """Return a chat's status. A killed chat is `interrupted`, though its row says `running`."""
    killed_ids = sorted(liveness.interrupted_chats(connection))
    killed: Any = sa.bindparam("killed", killed_ids, literal_execute=True, unique=True)
    return sa.case((_chats.id.in_(killed), "interrupted"), else_=CHAT_STATUS)


def starts_with(column: sa.Column[Any], prefix: str) -> sa.ColumnElement[bool]:
    """Match a prefix. Unlike LIKE, this tells case, has no wildcards, and uses an index."""
    return sa.and_(column >= prefix, column <= prefix + "\U0010ffff")
