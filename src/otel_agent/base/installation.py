"""What our messages say about installing an extra."""


def how_to_install(extra: str) -> str:
    """Return the README's install command for one extra.

    The command replaces none of the program's packages.
    """
    return (
        "In your clone of otel-agent, run: "
        "pip list --format=freeze --exclude otel-agent > installed.txt && "
        f"pip install --constraint installed.txt '.[{extra}]'"
    )
