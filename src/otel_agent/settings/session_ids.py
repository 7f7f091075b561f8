"""The ids that we generate for sessions that the user has not named."""

import functools
import os
import re

# "3f9a1c07be52" for a process, or "key_3f9a1c07be52" for a key of the proxy
_GENERATED_ID = re.compile("(key_)?[0-9a-f]{12}")


def new_session_id() -> str:
    """Return a random id of twelve hex digits."""
    return os.urandom(6).hex()


@functools.lru_cache(maxsize=64)
def is_generated_session_id(session: str) -> bool:
    """Return whether we generated this session id.

    Only the id's form can tell, since it may have come from another process.
    """
    return _GENERATED_ID.fullmatch(session) is not None
