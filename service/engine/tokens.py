"""Manages the named tokens, which are stored only as hashes."""

import secrets
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from rungway import wire
from rungway.common import size_limits
from rungway.service.engine.workers import hash_token
from rungway.service.errors import Conflict, NotFound
from rungway.service.store.rows import ADMIN, TokenRow
from rungway.service.store.writer import StoreWriter


class Principal(NamedTuple):
    """Who is calling, and with which rights."""

    name: str
    read_only: bool = False


class Tokens:
    """Answers from memory, as only the active service writes tokens."""

    def __init__(
        self, writer: StoreWriter, transaction: Callable[[], AbstractContextManager[object]]
    ) -> None:
        self._writer = writer
        self._transaction = transaction
        self.reload()

    def reload(self) -> None:
        with self._transaction():
            self._by_hash = {row.token_hash: row for row in self._writer.tokens()}

    def caller(self, token: str) -> Principal | None:
        row = self._by_hash.get(hash_token(token))
        return Principal(row.name, row.read_only) if row else None

    def named(self, name: str) -> TokenRow | None:
        return next((row for row in self._by_hash.values() if row.name == name), None)

    def listed(self) -> list[wire.Token]:
        return [_shown(row) for row in sorted(self._by_hash.values(), key=lambda row: row.name)]

    def create(self, name: str, read_only: bool) -> wire.NewToken:
        token = f"rw_{secrets.token_urlsafe(32)}"
        row = TokenRow(name, hash_token(token), read_only, time.time())
        with self._transaction():
            taken = [other.name for other in self._writer.tokens()]
            if name in (ADMIN, *taken):
                raise Conflict(f"the name {name!r} is taken; choose another, or revoke that token")
            if len(taken) >= size_limits.TOKENS:
                raise Conflict(f"there are {size_limits.TOKENS:,} tokens already; revoke some")
            self._writer.add(row)
        self.reload()
        return {**_shown(row), "token": token}

    def revoke(self, name: str) -> None:
        with self._transaction():
            row = next((row for row in self._writer.tokens() if row.name == name), None)
            if row is None:
                raise NotFound(f"there is no token named {name!r}")
            self._writer.remove(row)
        self.reload()


def _shown(row: TokenRow) -> wire.Token:
    return wire.Token(name=row.name, read_only=row.read_only, created_at=row.created_at)
