"""Keeps the former path of the client's errors, which users' pickles name."""

from rungway.common.http import Refused, Unreachable

__all__ = ["Refused", "Unreachable"]
