# Rock-paper-scissors, where every policy but one has a counter. It needs the extra `rl`.
name: rps
max_steps: 40
space:
  lr: {type: float, low: 1e-3, high: 1e-2, log: true}
  discount: 0  # PettingZoo ends this game by truncation, and nothing follows.
  entropy_weight: 0.1
  unroll: 4
trial:
  recipe: {name: impala, game: "game:one_throw", frames: 1000, episodes: 32}
scheduler: {name: league, population: 4, exploiters: 1, interval: 1, mutate: [lr], snapshots: 160}
