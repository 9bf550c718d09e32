"""Gives each job the results of the spec's preparation steps. Each variant is computed once.

docs/reference/tables.md says how a result is stored.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, TypeVar

from rungway.common import checksums
from rungway.common.checksums import DamagedCheckpoint
from rungway.common.processes import ProcessTree, describe_exit
from rungway.common.ray_setup import folder_for_sockets
from rungway.common.storage import PREPARED, Storage, checkpoint_key
from rungway.trainers.common.errors import LoadError
from rungway.trainers.common.spec import WorkerSpec
from rungway.trainers.data.cache import DataCache
from rungway.trainers.inputs.claims import Claim
from rungway.trainers.process.workspace import Workspace
from rungway.wire import Params

_T = TypeVar("_T")
_POLL_SECONDS = 0.25


class Patience(Protocol):
    """How a worker waits: for storage that is away, and while saying why it trains nothing."""

    def retry(self, action: Callable[[], _T]) -> _T: ...
    def reporting_blocked(self, cause: str) -> AbstractContextManager[None]: ...


class _NoPatience:
    def retry(self, action: Callable[[], _T]) -> _T:
        return action()

    def reporting_blocked(self, cause: str) -> AbstractContextManager[None]:
        return contextlib.nullcontext()


class PreparedInputs:
    def __init__(
        self,
        spec: WorkerSpec,
        storage: Storage,
        experiment: str,
        workspace: Workspace,
        cache: DataCache,
        patience: Patience | None = None,
    ) -> None:
        self._spec, self._storage, self._workspace, self._cache = spec, storage, workspace, cache
        self._top = checkpoint_key(experiment, PREPARED)
        self._patience = patience or _NoPatience()

    def link_fixed(self) -> None:
        """Link the results of the steps that have no parameters, before the code is imported."""
        for name, step in self._spec.preparation_steps.items():
            if not step["params"]:
                self._workspace.link(name, self._result(name, {}), is_fixed=True)

    def link_variants(self, params: Params) -> None:
        """Link the results that one trial's parameters call for."""
        variants = {
            name: self._result(name, {key: params[key] for key in step["params"] if key in params})
            for name, step in self._spec.preparation_steps.items()
            if step["params"]
        }
        for name, folder in variants.items():
            self._workspace.link(name, folder, is_fixed=False)
        self._cache.variants = tuple(folder.name for folder in variants.values())

    def _result(self, name: str, params: Params) -> Path:
        """Return the folder that has a variant on this node."""
        function = self._spec.preparation_steps[name]["function"]
        identity = json.dumps([self._spec.code, function, params], sort_keys=True)
        variant = hashlib.sha256(identity.encode()).hexdigest()[:32]
        (shared := self._workspace.shared / PREPARED).mkdir(exist_ok=True)
        if not (local := shared / variant).exists():
            blocked = self._patience.reporting_blocked(f"inputs.{name} is being prepared")
            with blocked, local.with_suffix(".lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                while not local.exists():
                    self._obtain(name, params, variant, local)
        return local.resolve()

    def _obtain(self, name: str, params: Params, variant: str, local: Path) -> None:
        """Fetch a stored result. If there is none, compute it, or wait for the worker that does."""
        retry, storage, record = self._patience.retry, self._storage, f"{self._top}/{variant}.json"
        claim = Claim(storage, f"{self._top}/{variant}.claims")
        while not retry(lambda: storage.exists(record)):
            if not retry(claim.take):
                time.sleep(_POLL_SECONDS)
                continue
            with claim.renewed():
                if not retry(lambda: storage.exists(record)):
                    self._compute(name, params, variant, record)
        content = retry(lambda: storage.read(record))
        try:
            retry(lambda: self._fetch(f"{self._top}/{json.loads(content)['folder']}", local))
        except (DamagedCheckpoint, FileNotFoundError, json.JSONDecodeError) as damage:
            print(f"The stored result of inputs.{name} is damaged ({damage}), and is made anew.")
            with contextlib.suppress(OSError):
                if storage.read(record) == content:  # Another node may have made it anew already.
                    storage.delete(record)

    def _fetch(self, key: str, local: Path) -> None:
        with self._storage.reading(key) as folder:
            if not (folder / checksums.CHECKSUMS).exists():
                raise DamagedCheckpoint("its checksums are missing")
            checksums.verify(self._storage, key, copy=folder)
            if self._storage.is_remote:
                shutil.copytree(
                    folder, draft := tempfile.mkdtemp(dir=local.parent), dirs_exist_ok=True
                )
                os.rename(draft, local)
            else:
                local.unlink(missing_ok=True)
                local.symlink_to(folder)

    def _compute(self, name: str, params: Params, variant: str, record: str) -> None:
        retry, storage = self._patience.retry, self._storage
        step, folder = self._spec.preparation_steps[name], f"{variant}-{secrets.token_hex(4)}"
        print(f"Preparing inputs.{name}" + f" with {params}" * bool(params), flush=True)
        with contextlib.ExitStack() as on_error:
            draft = retry(lambda: storage.draft(f"{self._top}/{folder}"))
            on_error.callback(storage.discard, draft)
            self._run(name, {"function": step["function"], "params": params, "folder": str(draft)})
            checksums.write(draft)
            retry(lambda: storage.commit(f"{self._top}/{folder}", draft))
            on_error.pop_all()
        storage.sync()
        described = {"folder": folder, "function": step["function"], "params": params}
        # A worker that was frozen past its claim must not replace what trials have since read.
        if not retry(lambda: storage.exists(record)):
            retry(lambda: storage.write(record, json.dumps(described).encode()))

    def _run(self, name: str, order: dict[str, Any]) -> None:
        """Run a step in a process of its own, so that its engine and its memory end with it."""
        spec = self._spec
        undeclared = sorted(spec.space.keys() - spec.preparation_steps[name]["params"])
        order |= {"undeclared": undeclared, "cpus": spec.resources.cpus}
        temporary = tempfile.TemporaryDirectory(
            prefix="rungway-", dir=folder_for_sockets(), ignore_cleanup_errors=True
        )
        with temporary as scratch, self._workspace.without_links():
            (exchange := Path(scratch, "order.json")).write_text(json.dumps(order))
            command = [sys.executable, "-P", "-u", "-m", "rungway.trainers.inputs.process"]
            env = {**os.environ, "RAY_TMPDIR": scratch}
            tree = ProcessTree([*command, str(exchange)], env, cwd=self._workspace.folder)
            try:
                code = tree.root.wait()
            finally:
                tree.kill()
            if code:
                cause = (
                    json.loads(exchange.read_bytes()).get("error") or f"it {describe_exit(code)}"
                )
                raise LoadError(f"inputs.{name}: {cause}")
