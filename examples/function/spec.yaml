name: own-loop
metric: val_loss
max_steps: 27
space:
  lr:    {type: float, low: 1e-4, high: 1e-1, log: true}
  width: {type: int, low: 16, high: 256, log: true}
trial: {function: "train:main"}
limits: {trials: 27}
