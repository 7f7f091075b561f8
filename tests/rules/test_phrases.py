"""The table of English phrases."""

import pytest

from otel_agent.rules import phrases


def entries():
    for name, group in vars(phrases).items():
        if isinstance(group, phrases.Group):
            for phrase in group.phrases:
                yield pytest.param(group, phrase, id=f"{name}: {phrase.example}")


@pytest.mark.parametrize(("group", "phrase"), list(entries()))
def test_each_example_matches_its_own_pattern(group, phrase):
    alone = phrases.Group(phrase, before=group.before, after=group.after, flags=group.regex.flags)

    assert alone.regex.search(phrase.example)
    assert group.regex.search(phrase.example)
