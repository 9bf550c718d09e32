"""Setting a Lightning Trainer or Fabric up for the ranks that its trial has."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rungway.trainers.frameworks.hooks import Hooks, hooks_of
from rungway.trainers.frameworks.lightning_state import is_a
from rungway.trial import Trial

_RECEIVED = "from_rank_0.ckpt"


def set_up(
    owner: Any,
    build: Callable[..., None],
    options: dict[str, Any],
    trial: Trial,
    has_callback: bool,
) -> None:
    """Construct `owner`, a Trainer or a Fabric, by calling `build` with the adjusted `options`."""
    if not _is_in_a_gang(trial):
        build(**options)
        _check_launcher(owner.strategy, trial, has_callback)
        return
    hooks = hooks_of(trial)
    if has_callback or _asks_for_several(options, trial):
        strategy = options.get("strategy", "auto")
        # The user's numbers may exceed this node's devices. `_join` sets the true ones.
        options |= {"devices": 1, "num_nodes": 1}
        options["strategy"] = "ddp" if strategy == "auto" else strategy
    elif options.get("devices", "auto") == "auto" and trial.world_size > 1:
        hooks.messages.warn(
            "Lightning trains on all the data on every rank. To divide it, add RungwayCallback or "
            "pass devices=trial.world_size"
        )
    build(**options)
    if hasattr(owner.strategy, "num_nodes"):
        _join(owner.strategy, trial)
        hooks.warn_of_idle_gpus("Lightning", trial)
        if is_a(owner, "Trainer") and hooks.rank_group.size > 1:
            _bridge_folders(owner, hooks)
    elif is_a(owner.strategy, "SingleDeviceStrategy"):
        owner.strategy._root_device = _own_device(owner.strategy.root_device)


def _is_in_a_gang(trial: Trial) -> bool:
    """Whether the trial has several ranks, or is the gang of one that `rungway check` forms."""
    dist = sys.modules["torch"].distributed
    has_group = dist.is_available() and dist.is_initialized()
    return "LOCAL_RANK" in os.environ and (trial.world_size > 1 or has_group)


def _asks_for_several(options: dict[str, Any], trial: Trial) -> bool:
    """Whether these options mean several processes, as Lightning reads them."""
    if options.get("strategy", "auto") != "auto" or options.get("num_nodes", 1) != 1:
        return True
    devices = options.get("devices", "auto")
    if devices == "auto":
        return "cpu" not in (trial.device, options.get("accelerator"))
    return len(devices) > 1 if isinstance(devices, list | tuple) else str(devices) != "1"


# On one rank


def _check_launcher(strategy: Any, trial: Trial, has_callback: bool) -> None:
    """Refuse to start processes, unless they are spawned and need nothing of the trial."""
    launcher = strategy.launcher
    if not is_a(launcher, "_SubprocessScriptLauncher", "_MultiProcessingLauncher"):
        return
    count = strategy.num_processes * strategy.num_nodes
    if count == 1:
        strategy._launcher = None
        return
    gpus = ", with `resources.gpus: 1`" if trial.device == "cuda" else ""
    advice = f"Set `resources.ranks: {count}` in the spec{gpus}, or pass devices=1"
    is_spawned = getattr(launcher, "_start_method", None) in ("spawn", "forkserver")
    if has_callback or not is_spawned or strategy.num_nodes > 1:
        raise ValueError(f"Lightning would run {count} processes, but the trial has one. {advice}")
    launcher.launch = functools.partial(_launch, launcher, advice)


def _launch(launcher: Any, advice: str, *arguments: Any, **options: Any) -> Any:
    del launcher.launch  # The launcher is sent to the processes, and must arrive as it was.
    try:
        return launcher.launch(*arguments, **options)
    except Exception as error:
        cause = (str(error).strip() or repr(error)).splitlines()[-1]
        raise RuntimeError(f"Lightning's own processes failed ({cause}). {advice}") from error


# On several ranks


def _join(strategy: Any, trial: Trial) -> None:
    """Have a strategy use this process as one of the trial's ranks."""
    is_newer = any(kind.__module__.startswith("lightning.") for kind in type(strategy).__mro__)
    fabric = "lightning.fabric" if is_newer else "lightning_fabric"
    environments = importlib.import_module(f"{fabric}.plugins.environments")
    # This one reads torchrun's variables, and never computes a rank from the size of a node.
    strategy.cluster_environment = environments.TorchElasticEnvironment()
    # Samplers multiply these two numbers. Only as one node do unequal nodes give the right product.
    strategy.parallel_devices = [_own_device(strategy.parallel_devices[0])] * trial.world_size
    strategy.num_nodes = 1
    strategy._launcher, strategy._start_method = None, "popen"
    importlib.import_module(f"{fabric}.utilities.rank_zero").rank_zero_only.rank = trial.rank


def _own_device(device: Any) -> Any:
    """Return this rank's GPU in place of the first one, which may be another rank's."""
    if device.type != "cuda" or not int(os.environ["LOCAL_RANK"]):
        return device
    return sys.modules["torch"].device("cuda", int(os.environ["LOCAL_RANK"]))


def _bridge_folders(trainer: Any, hooks: Hooks) -> None:
    """Make up for each rank having a working folder of its own, where Lightning expects one."""
    trainer._data_connector.prepare_data = functools.partial(_prepare_data, trainer, hooks)
    connector = trainer._checkpoint_connector
    connector._select_ckpt_path = functools.partial(_select, connector._select_ckpt_path, hooks)


def _prepare_data(trainer: Any, hooks: Hooks) -> None:
    """Call `prepare_data` once for each node, and then on all ranks if it wrote relative paths."""
    group, folder = hooks.rank_group, hooks.files.working_folder
    for owner in (trainer.datamodule, trainer.lightning_module):
        if owner is None or owner.prepare_data.__qualname__ == "DataHooks.prepare_data":
            continue
        nodes = group.broadcast(group.gather(trainer.node_rank))
        first = nodes.index(trainer.node_rank) if owner.prepare_data_per_node else 0
        before = set(folder.rglob("*"))
        if group.rank == first:
            owner.prepare_data()
        has_written = group.broadcast(any(group.gather(set(folder.rglob("*")) != before)))
        if has_written and group.rank != first:
            owner.prepare_data()


def _select(select: Callable[..., Any], hooks: Hooks, *arguments: Any, **options: Any) -> Any:
    """Return the checkpoint to load. One in rank 0's own folder is sent to the other ranks."""
    group, path = hooks.rank_group, select(*arguments, **options)
    is_sent = group.rank == 0 and path and os.path.isfile(path) and hooks.files.is_private(path)
    content = group.broadcast(Path(path).read_bytes() if is_sent else None)
    if content is None or group.rank == 0:
        return path
    (copy := hooks.files.root / _RECEIVED).write_bytes(content)
    return str(copy)
