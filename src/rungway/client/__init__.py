"""The Python client of the REST API."""

from rungway.client.api import Client

__all__ = ["Client"]
