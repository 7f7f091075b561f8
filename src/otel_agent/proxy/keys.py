"""The keys that the proxy issues. Only their hashes are stored."""

import hashlib
import secrets
import time
from typing import NamedTuple

import sqlalchemy as sa
from msgspec import Struct

from otel_agent.store.db.rows import as_text, epoch_ms, timestamp
from otel_agent.store.db.schema import proxy_keys

SECRET_PREFIX = "oak_"

_keys = proxy_keys.c


class ProxyKey(Struct):
    """An issued key, without its secret. Times are in Unix seconds."""

    id: str
    name: str | None
    created_at: int
    revoked_at: int | None


class IssuedKey(NamedTuple):
    """A new key with its secret, which cannot be read again later."""

    key: ProxyKey
    secret: str


def digest(secret: str) -> str:
    """Hash a key's secret. It is random and long, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def issue(connection: sa.Connection, name: str | None) -> IssuedKey:
    """Make and store a new key."""
    secret = SECRET_PREFIX + secrets.token_hex(24)
    now_ns = time.time_ns()
    key = ProxyKey(
        id=f"key_{secrets.token_hex(6)}",
        name=as_text(name),
        created_at=now_ns // 10**9,
        revoked_at=None,
    )
    row = {"id": key.id, "name": key.name, "hash": digest(secret), "ts": timestamp(now_ns)}
    connection.execute(proxy_keys.insert().values(row))
    return IssuedKey(key, secret)


def revoke(connection: sa.Connection, key_id: str) -> ProxyKey | None:
    """Revoke a key unless it is revoked already. Return it, or None if there is no such key."""
    update = proxy_keys.update().where(_keys.id == as_text(key_id), _keys.revoked_ts.is_(None))
    connection.execute(update.values(revoked_ts=timestamp(time.time_ns())))
    for key in read_all(connection):
        if key.id == key_id:
            return key
    return None


def read_all(connection: sa.Connection) -> list[ProxyKey]:
    """Return every key, revoked or not, with the oldest first."""
    keys = []
    for row in connection.execute(proxy_keys.select().order_by(_keys.ts, _keys.id)):
        key = ProxyKey(id=row.id, name=row.name, created_at=_seconds(row.ts), revoked_at=None)
        if row.revoked_ts:
            key.revoked_at = _seconds(row.revoked_ts)
        keys.append(key)
    return keys


def active_ids_by_hash(connection: sa.Connection) -> dict[str, str]:
    """Return the ids of the keys that are not revoked, by the hashes of their secrets."""
    rows = connection.execute(sa.select(_keys.hash, _keys.id).where(_keys.revoked_ts.is_(None)))
    return {row.hash: row.id for row in rows}


def _seconds(ts: str) -> int:
    return epoch_ms(ts) // 1000
