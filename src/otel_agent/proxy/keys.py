"""The keys that the proxy issues. Only their hashes are stored."""

import hashlib
import secrets
import time

import sqlalchemy as sa
from msgspec import Struct

from otel_agent.store.db.rows import as_text, epoch_ms, timestamp
from otel_agent.store.db.schema import proxy_keys

_keys = proxy_keys.c


class ProxyKey(Struct):
    id: str
    name: str | None
    created_at: int  # in Unix seconds
    revoked_at: int | None


def digest(secret: str) -> str:
    """A key is random and long, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def issue(connection: sa.Connection, name: str | None) -> tuple[ProxyKey, str]:
    key_id, secret, now = (
        f"key_{secrets.token_hex(6)}",
        f"oak_{secrets.token_hex(24)}",
        time.time_ns(),
    )
    connection.execute(
        proxy_keys.insert().values(
            id=key_id, name=as_text(name), hash=digest(secret), ts=timestamp(now)
        )
    )
    return ProxyKey(key_id, as_text(name), now // 10**9, None), secret


def revoke(connection: sa.Connection, key_id: str) -> ProxyKey | None:
    active = proxy_keys.update().where(_keys.id == as_text(key_id), _keys.revoked_ts.is_(None))
    connection.execute(active.values(revoked_ts=timestamp(time.time_ns())))
    return next((key for key in listed(connection) if key.id == key_id), None)


def listed(connection: sa.Connection) -> list[ProxyKey]:
    rows = connection.execute(proxy_keys.select().order_by(_keys.ts, _keys.id))
    return [
        ProxyKey(
            r.id, r.name, epoch_ms(r.ts) // 1000, r.revoked_ts and epoch_ms(r.revoked_ts) // 1000
        )
        for r in rows
    ]


def good(connection: sa.Connection) -> dict[str, str]:
    """The ids of those that are not revoked, by hash."""
    rows = connection.execute(sa.select(_keys.hash, _keys.id).where(_keys.revoked_ts.is_(None)))
    return {row.hash: row.id for row in rows}
