"""Searches over LoRA adapters, beside TRL's SFTTrainer under Ray Tune.

Usage: python benchmarks/finetune.py [speed] [quality] [memory]
It uses a GPU if there is one. MODEL names another model than distilgpt2, by hub id or folder.
docs/design/performance.md has the method.
"""

import ast
import contextlib
import json
import os
import random
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from contenders import run_on_tune, scratch, served
from figures import differences, figure, print_table

from rungway.wire import ENDED

MODEL = os.environ.get("MODEL", "distilbert/distilgpt2")
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
SCALE = 16 if DEVICE == "cuda" else 1
ROWS, VALIDATED, SECONDS = 72 * SCALE, 16 * SCALE, 75
SPACE = {
    "lr": {"type": "float", "low": 1e-5, "high": 1e-2, "log": True},
    "lora_rank": {"type": "choice", "values": [4, 8, 16]},
    "batch_size": {"type": "choice", "values": [2, 4, 8]},
}
CONFIGURATIONS = [
    {"lr": 10 ** (-4 + number / 6), "lora_rank": 4 << number // 4, "batch_size": 2 << number % 3}
    for number in range(12)
]


def docstrings() -> list[dict[str, str]]:
    """Pair each function's signature in Python's library with its docstring's first paragraph."""
    rows = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                prompt = f"In {path.stem}, {node.name}({ast.unparse(node.args)}) does this:"
                summary = " ".join(text.partition("\n\n")[0].split())
                rows.append({"prompt": prompt, "completion": f" {summary}"})
    return random.Random(0).sample(rows, ROWS + VALIDATED)


def recipe_in(folder: Path) -> dict[str, Any]:
    """Write the data, and save the model to a folder, so that neither side waits for a hub."""
    rows, recipe = docstrings(), {"name": "finetune", "model": str(folder / "model")}
    for key, some in {"data": rows[:ROWS], "validation_data": rows[ROWS:]}.items():
        (path := folder / f"{key}.jsonl").write_text("\n".join(map(json.dumps, some)))
        recipe[key] = str(path)
    transformers.AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(recipe["model"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(recipe["model"])
    tokens = sum(len(tokenizer(r["prompt"] + r["completion"]).input_ids) + 1 for r in rows[:ROWS])
    print(f"{MODEL} on {DEVICE}: {ROWS} rows with {tokens:,} tokens", flush=True)
    os.sync()
    return recipe


def bytes_under(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def on_rungway(recipe: dict[str, Any], **keys: Any) -> dict[str, Any]:
    """From the POST to the leaderboard. The service and Ray are up, but no worker is."""
    spec = {"metric": "val_loss", "space": SPACE, "trial": {"recipe": recipe}}
    spec |= {"resources": {"gpus": int(DEVICE == "cuda")}} | keys
    with scratch() as folder, served(folder) as (client, _):
        while not client.cluster()["nodes"]:
            time.sleep(0.1)
        began, most_stored = time.time(), 0
        id = client.submit(spec)["id"]
        while (ended := client.experiment(id))["state"] not in ENDED:
            with contextlib.suppress(FileNotFoundError):
                most_stored = max(most_stored, bytes_under(folder / "home/files"))
            time.sleep(0.25)
        leaders = client.leaderboard(id, limit=1)
        assert leaders and not ended["counts"]["failed"], ended
        return {
            "seconds": time.time() - began,
            "best": leaders[0]["value"],
            "trials": ended["trials"],
            "epochs": ended["steps"] / spec["max_steps"],
            "stored": max(most_stored, bytes_under(folder / "home/files")),
            "packing": ended.get("packing"),
        }


def on_tune(recipe: dict[str, Any], **job: Any) -> dict[str, Any]:
    actors = 4 if DEVICE == "cuda" else os.cpu_count()
    usual = {"device": DEVICE, "actors": actors, "recipe": recipe}
    return run_on_tune("trl_on_tune.py", usual | job)


def in_full(configurations: list[Any], max_steps: int) -> dict[str, Any]:
    keys = {"scheduler": "full", "sampler": "random", "max_steps": max_steps}
    return keys | {"try_first": configurations, "limits": {"trials": len(configurations)}}


def speed(recipe: dict[str, Any]) -> None:
    job = {"configurations": CONFIGURATIONS, "max_steps": 3}
    ours = on_rungway(recipe, **in_full(**job))
    print(ours, flush=True)
    runs = {"Rungway": ours, "TRL under Ray Tune": on_tune(recipe, **job)}
    rows = [
        [
            name,
            f"{run['seconds']:.0f}",
            f"{run['seconds'] / ours['seconds']:.2f}",
            f"{run['best']:.3f}",
        ]
        for name, run in runs.items()
    ]
    print_table("The same 12 configurations", ["Tool", "Seconds", "Rungway's lead", "Best"], rows)
    base, each = bytes_under(Path(recipe["model"])), ours["stored"] / ours["trials"]
    print(f"Storage at its fullest: {each / 1e6:.1f} MB a trial, {each / base:.3f} of one base")


def quality(recipe: dict[str, Any]) -> None:
    runs: dict[str, list[Any]] = {"Rungway": [], "TRL under Ray Tune": []}
    for seed in (1, 2, 3):
        ours = on_rungway(recipe, seed=seed, max_steps=9, limits={"time": SECONDS})
        # `limits.time` leaves the workers' start out, so Tune gets all the time that this took.
        theirs = on_tune(recipe, seed=seed, max_steps=3, space=SPACE, seconds=ours["seconds"])
        for side, run in zip(runs.values(), (ours, theirs), strict=True):
            side.append(run)
            print(seed, run, flush=True)
    names = ("best", "trials", "seconds")
    rows = [
        [tool, *(figure([run[name] for run in side], 3 * (name == "best")) for name in names)]
        for tool, side in runs.items()
    ]
    print_table("Default searches", ["Tool", "Validation loss", "Trials", "Seconds"], rows)
    bests = ([run["best"] for run in side] for side in runs.values())
    print(f"Rungway's minus Tune's: {figure(differences(*bests), 3)}")


@contextlib.contextmanager
def peak_memory(is_worker: Callable[[str], bool]) -> Iterator[list[int]]:
    """Watch the workers' summed proportional set size, in which a shared page counts once."""
    peak, is_over = [0], threading.Event()

    def watch() -> None:
        while not is_over.wait(0.5):
            with contextlib.suppress(psutil.Error):
                children = psutil.Process().children(recursive=True)
                workers = [each for each in children if is_worker(" ".join(each.cmdline()))]
                peak[0] = max(peak[0], sum(each.memory_full_info().pss for each in workers))

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        is_over.set()
        watcher.join()


def memory(recipe: dict[str, Any]) -> None:
    eight = [each | {"batch_size": 4} for each in CONFIGURATIONS[2:10]]
    job, rows = {"configurations": eight, "max_steps": 1}, []
    recipe = recipe | {"data": recipe["validation_data"]}  # A few batches reach the peak.
    whole = {"cpus": os.cpu_count(), "gpus": int(DEVICE == "cuda")}
    with peak_memory(lambda command: "trainers.worker.main" in command) as peak:
        packing = on_rungway(recipe, **in_full(**job), pack=8, resources=whole)["packing"]
    rows.append([f"Rungway: {packing}", f"{peak[0] / 1e6:,.0f}"])
    with peak_memory(lambda command: command.startswith("ray::Implicit")) as peak:
        on_tune(recipe, actors=8, **job)
    rows.append(["TRL in 8 processes", f"{peak[0] / 1e6:,.0f}"])
    print_table("Eight adapters at once", ["Tool", "MB of the host's memory"], rows)


if __name__ == "__main__":
    benchmarks = {run.__name__: run for run in (speed, quality, memory)}
    if unknown := set(sys.argv[1:]) - benchmarks.keys():
        sys.exit(f"there is no benchmark {min(unknown)!r}; use {', '.join(benchmarks)}")
    with scratch() as shared:
        block = recipe_in(shared)
        for part in sys.argv[1:] or benchmarks:
            benchmarks[part](block)
