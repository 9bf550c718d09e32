# A league of four main agents and an exploiter. It needs `pip install 'rungway[rl]'`.
name: tictactoe
max_steps: 20
space:
  lr:             {type: float, low: 1e-3, high: 1e-2, log: true}
  entropy_weight: {type: float, low: 1e-2, high: 1e-1, log: true}
  width: 128
  unroll: 8
trial:
  recipe: {name: impala, game: classic/tictactoe-v3, frames: 10000, episodes: 32}
scheduler: {name: league, population: 5, exploiters: 1, interval: 1, mutate: [lr, entropy_weight]}
