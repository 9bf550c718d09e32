"""Checks users' credentials, and issues the short-lived passes that a browser signs in with.

A pass keeps the token itself out of links. It is signed rather than stored, so it outlasts a
restart and a standby accepts it. It ends with the token that it was made from.
"""

import hmac
import time

from rungway import wire
from rungway.service.engine.tokens import Principal, Tokens
from rungway.service.store.rows import ADMIN

SECONDS = 24 * 3600
_PREFIX = "pass"


class Credentials:
    def __init__(self, token: str, tokens: Tokens) -> None:
        self._token = token.encode()
        self._tokens = tokens

    def is_own_token(self, credential: str) -> bool:
        return hmac.compare_digest(credential.encode(), self._token)

    def caller(self, credential: str) -> Principal | None:
        """Identify the holder of the service's own token, a named token or a pass."""
        if self.is_own_token(credential):
            return Principal(ADMIN)
        match credential.split("~"):
            case [prefix, name, end, _] if prefix == _PREFIX and end.isdecimal() and len(end) < 12:
                made = self._signed(name, int(end))
                is_good = made and hmac.compare_digest(made[1].encode(), credential.encode())
                return made[0] if made and is_good and int(end) > time.time() else None
        return self._tokens.caller(credential)

    def issue(self, caller: Principal) -> wire.Pass | None:
        """Make a pass for the caller, or return None if their token has been revoked."""
        end = int(time.time()) + SECONDS
        if (made := self._signed(caller.name, end)) is None:
            return None
        return wire.Pass(
            token=made[1], name=caller.name, read_only=caller.read_only, expires_at=end
        )

    def _signed(self, name: str, end: int) -> tuple[Principal, str] | None:
        row = self._tokens.named(name)
        if row is None and name != ADMIN:
            return None
        text = f"{_PREFIX}~{name}~{end}"
        signature = hmac.digest(self._token, f"{text}~{row and row.token_hash}".encode(), "sha256")
        return Principal(name, bool(row and row.read_only)), f"{text}~{signature[:16].hex()}"
