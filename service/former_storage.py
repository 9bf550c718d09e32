"""Copies code and checkpoints from a storage that the service used before."""

import logging
import shutil

from rungway.common.errors import StartupError
from rungway.common.storage import Storage, checkpoint_key, code_key

_log = logging.getLogger(__name__)

_DONE = "carried-over/done"


def carry_over(former: Storage, present: Storage) -> None:
    """Copy everything once, and leave `former` unchanged. An interrupted copy starts over."""
    try:
        archives, experiments = former.names(code_key("")), former.names("checkpoints")
        if not (archives or experiments) or former.url == present.url or present.exists(_DONE):
            return
        _log.warning("copying code and checkpoints from %s", former.url)
        for key in map(code_key, archives):
            present.write(key, former.read(key))
        for experiment in experiments:
            for name in former.names(checkpoint_key(experiment)):
                present.delete(key := checkpoint_key(experiment, name))
                with former.reading(key) as source, present.writing(key) as target:
                    shutil.copytree(source, target, dirs_exist_ok=True)
        present.sync()
        present.write(_DONE, former.url.encode())
    except OSError as error:
        raise StartupError(f"cannot copy from RUNGWAY_FORMER_STORAGE_URL: {error}") from None
