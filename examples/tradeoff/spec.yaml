# Accuracy against cost, among the networks that answer within a fifth of a millisecond.
name: tradeoff
objectives: {val_accuracy: max, cost: min}
constraints: {latency_ms: {max: 0.2}}
max_steps: 27
space:
  lr:         {type: float, low: 1e-4, high: 1e-1, log: true}
  width:      {type: int, low: 8, high: 1024, log: true}
  depth:      {type: int, low: 1, high: 4}
  batch_size: {type: choice, values: [32, 64, 128, 256]}
trial:
  recipe: {model: mlp, data: digits}
limits: {trials: 81}
