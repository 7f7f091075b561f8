"""Whom a chat works for."""

from typing import NamedTuple

from otel_agent.base import attributes as attr
from otel_agent.settings import is_generated_session_id


class Owner(NamedTuple):
    """The session, the user and the proxy's key. A call joins only a chat with the same owner."""

    session: str
    user: str | None
    key: str | None

    def is_named(self, process_session: str) -> bool:
        """Whether the program has said whose work this is.

        Different people may share the process's own session, or a key.
        """
        if self.user is not None:
            return True
        return self.session != process_session and not is_generated_session_id(self.session)

    def attributes(self) -> dict[str, object]:
        """Return the attributes that each of the owner's spans has, so it makes sense alone."""
        attributes: dict[str, object] = {attr.SESSION: self.session}
        if not is_generated_session_id(self.session):
            attributes[attr.CONVERSATION] = self.session
        if self.user is not None:
            attributes[attr.USER] = self.user
        return attributes
