"""The error that stops a rerun before anything is sent."""


class CannotRerun(Exception):
    """The call cannot be sent again as it was asked for. The message names the cause."""
