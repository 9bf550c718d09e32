"""What keeps a Ray that Rungway starts to this machine. It does not import Ray."""

import tempfile
from pathlib import Path

RAY_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload its working folder, which holds its own growing logs.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "SPT_NOENV": "1",  # Else Ray's process titles overwrite the tag that finds leftovers.
}
ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Despite its name, this makes Ray listen on loopback only. Ray reads it on import."""


def ray_home(folder: Path) -> str:
    """Make a HOME for Ray's processes, whose file keeps them from calling metadata addresses."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return str(folder)


def folder_for_sockets() -> str:
    """Return a temporary folder whose path is short, as a socket's has about 100 characters."""
    return base if len(base := tempfile.gettempdir()) <= 16 else "/tmp"
