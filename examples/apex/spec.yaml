# Balances a pole with Q-learning from replay, under PBT. It needs the extra `rl`.
name: apex
metric: return
mode: max
max_steps: 20
space:
  lr:                 {type: float, low: 3e-4, high: 3e-3, log: true}
  n_steps:            {type: int, low: 5, high: 16}
  target_period:      {type: int, low: 20, high: 200, log: true}
  samples_per_insert: {type: float, low: 4, high: 12, log: true}
  unroll: 32
trial:
  recipe: {name: apex, env: CartPole-v1, frames: 10000, episodes: 64}
scheduler: {name: pbt, population: 6, interval: 2, mutate: [lr, n_steps, target_period]}
