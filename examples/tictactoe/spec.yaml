# A league of three main agents and an exploiter. It needs the extra `rl`.
name: tictactoe
max_steps: 16
space:
  lr: {type: float, low: 2e-3, high: 1e-2, log: true}
  lr_schedule: linear
  entropy_weight: 0.1  # With much less, the agents settle on a few drawn lines of play.
  blunders: 0.2  # The share of the opponents' training moves that are random, to vary the play.
  activation: relu
  width: 128
  envs: 64
  unroll: 4
trial:
  recipe: {name: impala, game: classic/tictactoe-v3, frames: 20000, episodes: 32}
scheduler: {name: league, population: 4, exploiters: 1, interval: 1, mutate: [lr]}
