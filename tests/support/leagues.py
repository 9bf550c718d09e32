"""Pretend workers for a league, in which a trial's strength is its x."""

import random

from harness import FakeWorker

from rungway.wire import ENDED

SCHEDULER = {"name": "league", "population": 5, "interval": 2, "mutate": "x", "snapshots": 7}
LEAGUE = {"scheduler": SCHEDULER, "limits": {}, "metric": None, "max_steps": 12}
GAMES = 200


def chance(params, other):
    """The whole range of x is 400 points."""
    return 1 / (1 + 10 ** (other["x"] - params["x"]))


class Player(FakeWorker):
    def __init__(self, harness, experiment):
        super().__init__(harness, experiment, lambda params, step: {"x": params["x"]})

    def reports(self, upto, save=False):
        made = super().reports(upto, save)
        for report in made:
            report["matches"] = [self._match(each) for each in self.job.get("opponents", ())]
        return made

    def _match(self, opponent):
        wins = round(GAMES * chance(self.job["params"], opponent["params"]))
        named = {"opponent": opponent["trial"], "opponent_step": opponent["step"]}
        return named | {"wins": wins, "draws": 0, "losses": GAMES - wins}


def play(harness, id, workers=1, seed=0, between=lambda players: None):
    players, dice = [Player(harness, id) for _ in range(workers)], random.Random(seed)
    while harness.views.experiment(id)["state"] not in ENDED:
        player = dice.choice(players)
        (player.train if player.job else player.ask)()
        between(players)
    return harness.views.league(id)
