name: lightning-digits
metric: val_loss
max_steps: 9
space:
  lr:      {type: float, low: 1e-4, high: 1e-1, log: true}
  dropout: {type: float, low: 0, high: 0.5}
trial: {function: "train:main"}
limits: {trials: 18}
