"""The options for limits, which `run`, `proxy` and `check` share."""

from collections.abc import Callable
from typing import Any

import click

# For each limit, the placeholder for its value and its help.
_LIMITS = {
    "max_cost_usd": ("USD", "The most that a request may cost, with its sub-agents."),
    "max_tokens": ("N", "The most tokens for a request: input, cached and output together."),
    "max_llm_calls": ("N", "The most model calls for a request. Retries count."),
    "max_tool_calls": ("N", "The most tool calls for a request."),
    "max_repeats": ("N", "The longest loop that a request may have."),
    "max_seconds": ("S", "The longest that a request may run."),
    "max_session_cost_usd": ("USD", "The most that a whole session may cost."),
}


warn_only_option = click.option(
    "--warn-only", is_flag=True, default=None, help="At a limit, warn and go on."
)


def limit_options(**own_help: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that adds an option for each limit.

    `own_help` has the help of the limits that mean something else in this command.
    """

    def add_options(command: Callable[..., Any]) -> Callable[..., Any]:
        for name, (metavar, text) in reversed(_LIMITS.items()):
            flag = f"--{name.replace('_', '-')}"
            command = click.option(flag, metavar=metavar, help=own_help.get(name, text))(command)
        return command

    return add_options
