"""Replay must notice that a secret was taken out of a recording, whichever rule did it."""

import re

import pytest

from otel_agent.base.redaction import Redactor
from otel_agent.rules.replay import redaction_rule_in


@pytest.mark.parametrize("rule", ["employee-id", "employee id", "hr/employee", "e" * 100])
def test_the_marker_of_a_users_rule_is_found_whatever_its_name(rule):
    stored = Redactor({rule: re.compile(r"E-\d{6}")}).text("It is E-123456.")

    assert redaction_rule_in(stored.encode()) == rule


def test_text_without_a_marker_has_no_rule():
    assert redaction_rule_in(b"It is [REDACTED].") is None
