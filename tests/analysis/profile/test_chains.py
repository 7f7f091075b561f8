"""The chains of parts agree with plain lists."""

import itertools
import random

from otel_agent.analysis.profile.prompts import Link, Part, Source


def test_searches_in_random_trees():
    chance = random.Random(1)
    parts = [Part(Source("user"), chance.randrange(5)) for _ in range(3)]
    links = [Link()]
    for _ in range(600):
        links.append(chance.choice(links[-5:]).then(chance.choice(parts)))

    for _ in range(500):
        one, other = chance.sample(links, 2)
        pairs = zip(one.parts(), other.parts(), strict=False)
        shared = [part for part, _ in itertools.takewhile(lambda pair: pair[0] is pair[1], pairs)]
        assert one.shared_with(other).parts() == shared
        assert one.starts_with(other) == (shared == other.parts())

        tokens = chance.randint(0, one.end)
        ends = [0, *itertools.accumulate(part.tokens for part in one.parts())]
        first = one.first(lambda link, tokens=tokens: link.end >= tokens)
        assert first.depth == next(depth for depth, end in enumerate(ends) if end >= tokens)
