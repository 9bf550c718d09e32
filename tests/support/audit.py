"""Holds what the service stored after a chaos run against the log that the trials wrote."""

import functools
import time
from collections import Counter, defaultdict

import psutil
import psycopg
from chaos import CHECKPOINT_SECONDS
from chaos_trial import STEP_SECONDS, link
from live import is_alive

# One interval; the step that ends it; and the next, while that checkpoint's report is on its way.
MOST_STEPS_LOST = round(CHECKPOINT_SECONDS / STEP_SECONDS) + 2


class Run:
    """One call of the trial's function, on rank 0."""

    def __init__(self, entries):
        self.id, self.start = entries[0]["run"], entries[0]["step"]
        self.steps = {entry["step"]: entry["time"] for entry in entries if entry["kind"] == "step"}
        self.is_acknowledged = entries[-1]["kind"] == "acknowledged"

    def last_step(self, windows):
        """What a worker trains after it is cut off from the service was not there to be lost."""
        last = max(self.steps.values(), default=0)
        cuts = [w.start for w in windows if w.fault.startswith("cut") and w.start < last < w.end]
        return max((s for s, at in self.steps.items() if at <= min([*cuts, last])), default=0)


def audit(chaos):
    """Waits for the searches to end. Returns the breaches, and a count of what was checked."""
    stack, breaches, counts = chaos.stack, [], Counter()
    ended = {name: stack.ended(id) for name, id in chaos.experiments.items()}
    entries = defaultdict(lambda: defaultdict(list))
    for entry in (entry for entry in chaos.ledger() if entry["rank"] == 0):
        entries[entry["search"], entry["trial"]][entry["run"]].append(entry)
    stored = {}
    for name, experiment in ended.items():
        if experiment["state"] != "finished":
            breaches.append(f"{name} is {experiment['state']}: {experiment['reason']}")
        for trial in stack.trials(experiment["id"]):
            detail, results = stack.get(f"/trials/{trial['id']}"), stack.metrics(trial["id"])
            runs = [Run(own) for _, own in sorted(entries[name, trial["number"]].items())]
            found = list(_record_breaches(detail, results))
            if not name.startswith("pack"):
                # How much these train again depends on the damage, or on the time of a write.
                is_bounded = not (trial["id"] in chaos.damaged or name.startswith("large"))
                found += _ledger_breaches(results, runs, chaos.windows, counts, is_bounded)
            counts["damage found"] += "was damaged" in stack.logs(trial["id"])
            breaches += [f"{name} trial {trial['number']}: {breach}" for breach in found]
            stored |= {(trial["id"], step): metrics for step, metrics in results.items()}
            counts["attempts lost"] += sum(a["outcome"] == "lost" for a in detail["attempts"])
            counts["trials"] += 1
    breaches += [f"{key} changed" for key, shown in chaos.seen.items() if stored.get(key) != shown]
    deadline = time.monotonic() + 120  # Files are deleted one by one, which is slow under load.
    while (leaks := list(_leaks(chaos))) and time.monotonic() < deadline:
        time.sleep(1)
    return breaches + leaks, counts | Counter(searches=len(ended), reports=len(stored))


def _record_breaches(trial, results):
    if trial["state"] not in ("completed", "stopped"):
        yield f"is {trial['state']}: {trial['reason']}"
    if list(results) != list(range(trial["start_step"] + 1, trial["step"] + 1)):
        yield f"has the steps {list(results)}"
    if any(attempt["outcome"] is None for attempt in trial["attempts"]):
        yield "an attempt is still open"


def _ledger_breaches(results, runs, windows, counts, is_bounded):
    by_id = {run.id: run for run in runs}
    writers = {metrics["run"] for metrics in results.values()}
    owners = [run for run in runs if run.id in writers or run.is_acknowledged]
    for step, metrics in results.items():
        trained_at = by_id[metrics["run"]].steps.get(step) if metrics["run"] in by_id else None
        if trained_at is None or metrics["chain"] != functools.reduce(link, range(step + 1)):
            yield f"step {step} was never trained so"
        elif any(metrics["run"] < other.id < trained_at for other in owners):
            yield f"step {step} was stored for an owner that had been replaced"
    for run in (run for run in runs if run.is_acknowledged):
        if lost := [s for s in run.steps if s not in results or results[s]["run"] > run.id]:
            yield f"the acknowledged steps {lost} were lost"
    for run in runs if is_bounded else ():
        if successor := next((other for other in owners if other.id > run.id), None):
            lost = run.last_step(windows) - max(successor.start, run.start)
            counts["most steps lost"] = max(counts["most steps lost"], lost)
            if lost > (0 if run.is_acknowledged else MOST_STEPS_LOST):
                yield f"{lost} steps of the run from {run.id} were trained again"


def _is_left_running(worker):
    """A spare process waits in the root folder, for as long as its actor stays."""
    try:
        return worker.cwd() != "/" or "ray::" not in " ".join(
            psutil.Process(worker.ppid()).cmdline()
        )
    except psutil.NoSuchProcess:
        return is_alive(worker.pid)


def _leaks(chaos):
    stack, entries = chaos.stack, chaos.ledger()
    env = stack.services["service"]["environment"]
    url = env["RUNGWAY_DATABASE_URL"].replace(
        "@postgres", f"@{stack.containers['postgres'].address}"
    )
    with psycopg.connect(url) as database:
        query = "SELECT experiment || '/' || checkpoint FROM {} WHERE checkpoint IS NOT NULL"
        named = {
            n for table in ("trials", "donors") for (n,) in database.execute(query.format(table))
        }
    paths = chaos.in_storage("print(*(e.name for e in storage.entries('checkpoints')))").split()
    kept = {"/".join(path.split("/")[:2]) for path in paths}
    yield from (f"the checkpoint {name} is missing" for name in named - kept)
    yield from (f"the checkpoint {name} was left behind" for name in kept - named)
    for name, container in stack.containers.items():
        if any(map(_is_left_running, container.processes("trainers.worker.main"))):
            yield f"a worker was left running on {name}"
        # What a node's death leaves on its disk, the next worker on that node removes.
        if any(e["host"] == name and e["time"] > container.last_death for e in entries):
            folders = container.disk.glob("tmp/rungway-worker-*")
            yield from (f"{path} was left behind" for path in folders)
