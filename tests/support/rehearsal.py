"""A real service in this process, whose workers only pretend to train."""

import httpx
from harness import Harness
from specs import curve

from rungway.common.settings import read_settings
from rungway.common.storage import open_storage
from rungway.service.server import Server, listen
from rungway.service.store.views import Views

TOKEN = "admin-token"


class Rehearsal(Harness):
    def __init__(self, home, database_url=""):
        variables = {"RUNGWAY_HOME": str(home), "RUNGWAY_DATABASE_URL": database_url}
        self.settings = read_settings(variables)
        self.storage = open_storage(self.settings.storage_url)
        self._port = 0
        self.open()

    def open(self):
        """Again, it takes the same port."""
        listener = listen("127.0.0.1", self._port)
        self._port = listener.getsockname()[1]
        self.server = Server(self.settings, TOKEN, listener)
        self.url, self.engine = self.server.url, self.server.engine
        self.views = Views(self.server.database, self.storage)
        self.engine.activate_all()
        self.api = self.client(TOKEN)

    def close(self):
        self.server.__exit__(None, None, None)

    def client(self, token):
        headers = {"Authorization": f"Bearer {token}"}
        return httpx.Client(base_url=f"{self.url}/api/v1", headers=headers, trust_env=False)

    def finished(self, curve=curve, **changes):
        id = self.create(**changes)
        self.finish(id, curve)
        return id
