"""Keeping secrets out of what we store, export and log.

`Redactor` replaces each secret with a marker such as `[REDACTED:openai-key]`. It finds them in
three ways:

- By a well-known form, such as that of an OpenAI key: `forms`.
- As a credential that this process has used or has in its variables: `known` and `environment`.
- By the name or the place of a value, as in `password = ...`: `named`. That takes the names from
  `names`, the syntax around them from `assignments` and `fields`, the values from `quoted` and
  `unquoted`, and the verdict from `values`. `positional` and `kubernetes` need no name.

`streams` handles a secret that is split over events, and `pieces` a very large body.
"""

from otel_agent.base.redaction.redactor import Redactor

__all__ = ["Redactor"]
