"""Reinforcement learning: the recipe beside RLlib's, PBT beside random search, and leagues.

Usage: python benchmarks/agents.py [cartpole] [apex] [speed] [pbt] [tictactoe] [rps]
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import pettingzoo
import torch
from contenders import RUNGWAY, WORKLOADS, environment, scratch, served
from figures import differences, figure, print_table
from game_tree import losses

import rungway
from rungway.common.processes import ProcessTree
from rungway.common.settings import read_settings
from rungway.rl import Agent, QAgent
from rungway.service.cluster.cluster import driver_environment
from rungway.spec.document import read_document

EXAMPLES = Path(__file__).parents[1] / "examples"
SEEDS = range(1, 6)  # The examples were written on seed 0.
SOLVED, EPISODES = 475, 100


def example(name: str) -> dict[str, Any]:
    return read_document((EXAMPLES / name / "spec.yaml").read_bytes())


def finished(client: rungway.Client, spec: dict[str, Any], folder: Path) -> rungway.Result:
    id = client.submit(spec, folder=folder)["id"]
    ended = client.wait(id)
    assert ended["state"] == "finished" and not ended["counts"]["failed"], ended
    return rungway.Result(id, client)


def fresh_return(result: rungway.Result) -> float:
    """Over new episodes, as the best of a search's own tests is biased upwards."""
    recipe = result.experiment["spec"]["trial"]["recipe"]
    env, kind = gymnasium.make(recipe["env"]), QAgent if recipe["name"] == "apex" else Agent
    agent = kind(env.observation_space, env.action_space, result.best.params, seed=0)
    result.load(model=agent.model)
    return mean_return(env, agent.act)


def mean_return(env: gymnasium.Env, act: Callable[[Any], Any]) -> float:
    total = 0.0
    for episode in range(EPISODES):
        seen, ends = env.reset(seed=episode)[0], [False]
        while not any(ends):
            seen, reward, *ends, _ = env.step(act(seen))
            total += float(reward)
    return total / EPISODES


def cartpole(name: str = "cartpole") -> None:
    """The command itself, from a cold start to its exit."""
    rows = []
    for seed in SEEDS:
        with scratch() as folder:
            spec, began = folder / "spec.json", time.time()
            spec.write_text(json.dumps(example(name) | {"seed": seed}))
            command = [*RUNGWAY, "run", str(spec)]
            subprocess.run(command, env=environment(folder), check=True, capture_output=True)
            seconds = time.time() - began
            with served(folder) as (client, _):
                id = next(client.experiments())["id"]
                solved = [
                    attempt["started_at"] + attempt["seconds"] - began
                    for record in client.records(id, history=True)
                    for attempt in record["attempts"]
                    for each in record["history"]
                    if each["step"] == attempt["end_step"]
                    and float(each["metrics"]["return"]) >= SOLVED
                ]
                tested = fresh_return(rungway.Result(id, client))
        rows.append(
            [seed, f"{min(solved):.0f}" if solved else "never", f"{seconds:.0f}", f"{tested:.0f}"]
        )
    header = ["Seed", f"Seconds to {SOLVED}", "Seconds in all", "The winner's return"]
    print_table(f"CartPole under PBT, with examples/{name}", header, rows)


def apex() -> None:
    cartpole("apex")


def _rllib_rate(job: dict[str, Any]) -> float:
    with scratch() as folder:
        own = environment(folder)
        # Its Ray gets the same fences as the embedded one: loopback only, and no calls out.
        env = driver_environment(read_settings(own), own) | {"OMP_NUM_THREADS": "1"}
        command = [sys.executable, str(WORKLOADS / "on_rllib.py"), json.dumps(job), str(folder)]
        tree = ProcessTree(
            command, env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        try:
            said = []
            for line in tree.root.stdout or ():
                if rate := re.match(r"rate (\S+)", line):
                    return float(rate[1])
                said.append(line)
            raise RuntimeError("".join(said))
        finally:
            tree.kill()


def _own_rate(client: rungway.Client, env: str, ranks: int, job: dict[str, Any]) -> float:
    """Over the whole job, with its tests and its checkpoint."""
    spec = {"metric": "return", "mode": "max", "max_steps": 5, "limits": {"trials": 1}}
    spec |= {"space": {"envs": job["envs"], "unroll": job["unroll"]}, "seed": job["seed"]}
    spec |= {"trial": {"recipe": {"env": env, "frames": 60_000}}, "scheduler": "full"}
    best = finished(client, spec | {"resources": {"ranks": ranks}}, WORKLOADS).best
    return best.metrics["frames"] / client.trial(best.trial_id)["attempts"][0]["seconds"]


def speed() -> None:
    rows = []
    for env, mode in (("CartPole-v1", "vector_entry_point"), ("worlds:cartpole", "sync")):
        jobs = [{"envs": 32, "unroll": 50, "mode": mode, "seed": seed} for seed in SEEDS]
        with scratch() as folder, served(folder) as (client, _):
            two, one = ([_own_rate(client, env, ranks, job) for job in jobs] for ranks in (2, 1))
        theirs = list(map(_rllib_rate, jobs))
        lead = statistics.fmean(two) / statistics.fmean(theirs)
        rows.append([mode, figure(two), figure(theirs), f"{lead:.1f}", figure(one)])
    header = ["Environments", "Rungway", "RLlib", "Rungway's lead", "Rungway on one core"]
    print_table("Frames a second", header, rows)


def pbt() -> None:
    """Random search trains the very configurations that PBT begins with, each to the end."""

    def rows(client: rungway.Client) -> Iterator[list[object]]:
        for steps in (6, 12):
            spec = example("cartpole") | {"max_steps": steps, "sampler": "random"}
            spec["scheduler"]["interval"] = 2
            blind = {"scheduler": "full", "limits": {"trials": spec["scheduler"]["population"]}}
            ours, theirs = (
                [fresh_return(finished(client, spec | own | {"seed": s}, WORKLOADS)) for s in SEEDS]
                for own in ({}, blind)
            )
            frames = steps * spec["trial"]["recipe"]["frames"] * spec["scheduler"]["population"]
            yield [f"{frames:,}", *map(figure, (ours, theirs, differences(ours, theirs)))]

    with scratch() as folder, served(folder) as (client, _):
        header = ["Frames", "PBT", "Random search", "Difference"]
        print_table("The winner's return", header, rows(client))


def _agent_for(game: Any, params: dict[str, Any]) -> Agent:
    player = game.possible_agents[0]
    return Agent(game.observation_space(player), game.action_space(player), params, seed=0)


def tictactoe() -> None:
    def rows(client: rungway.Client) -> Iterator[list[object]]:
        for seed in SEEDS:
            result = finished(client, example("tictactoe") | {"seed": seed}, WORKLOADS)
            agent = _agent_for(pettingzoo.make("aec", "classic/tictactoe-v3"), result.best.params)
            result.load(model=agent.model)
            lost = [losses(agent, *each) for each in ((False, False), (True, False), (False, True))]
            yield [seed, f"{result.experiment['seconds']:.0f}", *(f"{each:.2f}" for each in lost)]

    with scratch() as folder, served(folder) as (client, _):
        header = ["Seed", "Seconds", "To a random player", "With its likeliest moves"]
        print_table("% of games lost", [*header, "To its best reply"], rows(client))


def _throws(client: rungway.Client, trial: str, step: int) -> np.ndarray:
    """Its chances of rock, paper and scissors."""
    game = pettingzoo.make("aec", "classic/rps-v2")
    game.reset()
    agent = _agent_for(game, client.trial(trial)["params"])
    with tempfile.TemporaryDirectory() as folder:
        saved = client.download_checkpoint(trial, folder, step=step) / "model.pt"
        agent.model.load_state_dict(torch.load(saved))
    logits = agent.outputs(agent.senses.read([game.observe("player_0")]))[0]
    return torch.from_numpy(logits.copy()).softmax(0).numpy()


def _exploitability(throws: np.ndarray) -> float:
    """What the best reply wins a game: 0 against an even mix, and 1 against a single throw."""
    return float((np.roll(throws, 1) - np.roll(throws, -1)).max())


def rps() -> None:
    """Self-play has the learner and the frames of a member, and a rate from the same range."""
    folder, columns = EXAMPLES / "rps", []
    alone = {"metric": "return", "mode": "max", "scheduler": "full", "limits": {"trials": 4}}
    with scratch() as home, served(home) as (client, _):
        for seed in SEEDS:
            spec = example("rps") | {"seed": seed, "sampler": "random"}
            league, selves = (finished(client, spec | own, folder) for own in ({}, alone))
            kept = [each for each in client.league(league.id)["snapshots"] if each["is_kept"]]
            mixture = np.mean([_throws(client, s["trial_id"], s["step"]) for s in kept], axis=0)
            lasts = [_throws(client, t["id"], t["step"]) for t in client.trials(selves.id)]
            leader = _throws(client, league.best.trial_id, league.best.step)
            of_selves = statistics.fmean(map(_exploitability, lasts))
            columns.append([_exploitability(mixture), _exploitability(leader), of_selves])
    mixtures, leaders, lone = zip(*columns, strict=True)
    header = ["The league's mixture", "Its leader alone", "Self-play's last agent", "Seeds won"]
    won = sum(each < 0 for each in differences(mixtures, lone))
    row = [*(figure(each, 3) for each in (mixtures, leaders, lone)), f"{won} of {len(SEEDS)}"]
    print_table("Exploitability", header, [row])


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (cartpole, apex, speed, pbt, tictactoe, rps)}
    for wanted in sys.argv[1:] or parts:
        parts[wanted]()
