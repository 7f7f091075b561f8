"""The error that stops evals before anything runs."""


class SetupError(Exception):
    """A mistake in a file of scenarios, a target, a check or the judge's settings.

    The message says where the mistake is, and what to do.
    """
