# rungway simulate examples/simulation/spec.yaml --curve curves:loss --workers 8
name: what-if
metric: val_loss
max_steps: 27
space:
  lr:    {type: float, low: 1e-4, high: 1e-1, log: true}
  width: {type: int, low: 32, high: 512, step: 32}
forbid: ["lr * width > 16"]
try_first: [{lr: 1e-3, width: 128}]
trial:
  recipe: {model: mlp, data: digits}
limits: {trials: 100, time: 2h}
