"""The client that a command uses."""

import contextlib
from collections.abc import Iterator

from rungway.client import Client
from rungway.client.discovery import Endpoint, ServiceLocator


class CommandClient(Client):
    """A client that stays with one endpoint, and reports an outage at once."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint.url, endpoint.token, patience=0)
        self.has_workers = endpoint.has_workers


@contextlib.contextmanager
def connect() -> Iterator[CommandClient]:
    """Find the service once, for all the calls of a command."""
    with ServiceLocator().endpoint() as endpoint, CommandClient(endpoint) as client:
        yield client
