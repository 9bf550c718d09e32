# Balances a pole under PBT. It needs the extra `rl`.
name: cartpole
metric: return
mode: max
max_steps: 30
space:
  lr:             {type: float, low: 1e-4, high: 1e-2, log: true}
  entropy_weight: {type: float, low: 1e-4, high: 1e-1, log: true}
  discount:       {type: choice, values: [0.9, 0.95, 0.98, 0.99, 0.995]}
trial:
  recipe: {name: impala, env: CartPole-v1, frames: 10000}
scheduler: {name: pbt, population: 8, interval: 3, mutate: [lr, entropy_weight, discount]}
