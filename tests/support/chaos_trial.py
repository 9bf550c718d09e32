"""The trial of the chaos runs. It writes all that it does in a ledger that no fault reaches."""

import importlib
import json
import os
import socket
import time

STEP_SECONDS = 0.25


def link(chain, step):
    """Only the steps 1 to n, once each and in order, give the chain of step n."""
    return (31 * chain + step) % 1_000_003


class State:
    def __init__(self, note, ballast):
        self.step = self.chain = 0
        self._ballast = ballast and importlib.import_module("numpy").zeros(ballast, "uint8")
        self._note = note

    def state_dict(self):
        own = {"step": self.step, "chain": self.chain}
        return own | {"pause": Pause(self._note), "ballast": self._ballast}

    def load_state_dict(self, state):
        self.step, self.chain = state["step"], state["chain"]


class Pause:
    """Holds a checkpoint half written for a moment, so that a kill can be aimed there."""

    def __init__(self, note):
        self._note = note

    def __reduce__(self):
        self._note("saving")
        time.sleep(0.05)
        return int, ()


def main(trial):
    run = time.time()

    def note(kind):
        if trial.rank == 0 or kind == "step":
            entry = {"search": os.environ["SEARCH"], "trial": trial.number, "rank": trial.rank}
            entry |= {"run": run, "kind": kind, "step": state.step, "time": time.time()}
            entry |= {"host": socket.gethostname(), "pid": os.getpid()}
            with open("/ledger/entries", "a") as ledger:
                ledger.write(json.dumps(entry) + "\n")

    state = State(note, ballast := trial.params.get("ballast", 0))
    trial.track(state=state)
    note("begin")
    try:
        for step in trial.steps():
            time.sleep(STEP_SECONDS)
            state.step, state.chain = step, link(state.chain, step)
            note("step")
            trial.report(loss=(trial.params["x"] - 0.3) ** 2 + 1 / step, run=run, chain=state.chain)
    except BaseException as error:
        # A pause comes only after the service's answer, unless the checkpoint is a large one.
        if not (isinstance(error, Exception) or ballast):
            note("acknowledged")
        raise
