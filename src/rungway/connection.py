"""The client's errors under their former module path, which users' pickles still name."""

from rungway.common.http import Refused, Unreachable

__all__ = ["Refused", "Unreachable"]
