"""No trial harms the next one on its worker."""

import pytest
from live import eventually

ONE_WORKER = {"limits": {"trials": 5, "concurrent": 1}, "max_steps": 3}
START = """
    import contextlib, logging, os, subprocess, sys, threading, time

    def loop(trial, **more):
        trial.track(counts={"made": 1})
        for step in trial.steps():
            print("printed by", trial.number)
            logging.warning("logged by %d", trial.number)
            trial.report(loss=trial.params["x"] + 1 / step, pid=os.getpid(), **more)
"""


def search(served, code, **changes):
    """Returns the experiment, and the processes that its trials ran in."""
    id = served.submit(START + code, **ONE_WORKER | changes)
    experiment, trials = served.ended(id), served.trials(id)
    assert trials and {t["reason"] for t in trials if t["state"] == "failed"} == set()
    return experiment, {m["pid"] for t in trials for m in served.metrics(t["id"]).values()}


def test_streams_logging_variables_and_switches_are_put_back(served):
    code = """
    import torch

    def state():
        root, own = logging.root, logging.getLogger("own")
        return {f"{k}={v}" for k, v in os.environ.items()} | set(map(repr, enumerate([
            sys.path, sys.argv, os.listdir(), os.umask(0o022),
            own.handlers, own.level, root.level, root.manager.disable, sys.stdout.closed,
            torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_num_threads(),
        ])))

    seen = []

    def main(trial):
        seen.append(state())
        assert seen[0] == seen[-1], seen[0] ^ seen[-1]
        print("begun by", trial.number)
        logging.getLogger("own").addHandler(logging.FileHandler("own.log"))
        logging.getLogger("own").setLevel(logging.DEBUG)
        logging.disable(logging.ERROR)
        os.environ["MINE"] = os.environ.pop("HOME")
        sys.path.append("mine"), sys.argv.append("--mine"), os.umask(0o077)
        torch.set_default_dtype(torch.float64), torch.set_grad_enabled(False)
        torch.set_num_threads(3)
        os.mkdir("deeper"), os.chdir("deeper")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        sys.stdout.close()
        with open("out.txt", "w") as sys.stdout:
            loop(trial)
    """
    experiment, pids = search(served, code)
    assert len(pids) == 1
    for trial in served.trials(experiment["id"]):
        assert set(served.logs(trial["id"]).splitlines()) >= {f"begun by {trial['number']}"}


def test_what_a_module_does_when_it_is_imported_stays_with_it(served):
    setup = "import logging, os; os.environ['ONCE'] = '1'; cache = []; logging.root.setLevel(10)"
    code = """
    def main(trial):
        import settings
        settings.cache.append(trial.number)
        assert os.environ["ONCE"] and logging.root.level == 10
        loop(trial, cached=len(settings.cache))
    """
    experiment, _ = search(served, code, files={"settings.py": setup}, scheduler="full")
    assert served.metrics(served.trials(experiment["id"])[-1]["id"])[3]["cached"] == 5


def test_models_that_refer_to_themselves_are_freed(served):
    code = """
    import weakref
    alive = weakref.WeakSet()

    class Model:
        def __init__(self):
            self.owner = self
        def state_dict(self): return {}
        def load_state_dict(self, state): pass

    def main(trial):
        import gc
        assert not alive
        alive.add(model := Model())
        trial.track(model=model)
        gc.collect()  # It is now of the oldest generation.
        loop(trial)
    """
    assert len(search(served, code)[1]) == 1


@pytest.mark.parametrize(
    ("leak", "cause"),
    [
        ("threading.Thread(target=lambda: time.sleep(99)).start()", "a thread running"),
        ("subprocess.Popen(['sleep', '99'])", "a process running (sleep 99)"),
    ],
)
def test_an_unfit_worker_is_replaced_and_the_cause_is_shown(served, leak, cause):
    code = f"""
    def main(trial):
        assert threading.active_count() < 9
        if trial.number == 1:
            {leak}
        loop(trial)
    """
    experiment, pids = search(served, code, scheduler="full")
    assert len(pids) == 2
    eventually(lambda: cause in str(served.experiment(experiment["id"])["warnings"]))


def test_a_set_up_that_works_once_a_process_gets_a_new_one(served):
    code = """
    registry = set()

    def main(trial):
        if registry:
            raise ValueError("the resolver is already registered")
        registry.add("resolver")
        loop(trial)
    """
    experiment, pids = search(served, code, scheduler="full", limits={"trials": 3, "concurrent": 1})
    assert len(pids) == 3 and "already registered" in str(experiment["warnings"])


def test_trackers_keep_the_worker_and_each_trial_gets_a_run_of_its_own(served):
    code = """
    import wandb
    from torch.utils.tensorboard import SummaryWriter

    def main(trial):
        assert wandb.run is None
        wandb.init().log({"loss": 1})
        SummaryWriter("runs").add_scalar("loss", 1)
        loop(trial)
    """
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_DIR": "."}
    env |= dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"), str(served.folder / "wandb"))
    experiment, pids = search(served, code, env=env, outputs=["runs/", "wandb/"])
    assert len(pids) == 1 and experiment["warnings"] == []


def test_a_module_that_starts_the_worker_again_fails_the_search_and_names_ranks(served):
    code = "import os, sys\nos.system(f'{sys.executable} {sys.argv[0]}')\ndef main(trial): pass"
    experiment = served.ended(served.submit(code))
    assert experiment["state"] == "failed" and "resources.ranks" in str(experiment)
