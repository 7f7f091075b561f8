"""Waiting for spans to reach the store, even on a busy machine."""

import otel_agent

# The default timeout is too short when other programs keep the CPU and the disk busy. A program
# that a test starts cannot import this module, so it passes the same number itself.
_SECONDS = 60


def flush():
    """Wait until every span that has ended is stored, and fail the test if one is not."""
    assert otel_agent.flush(_SECONDS)
