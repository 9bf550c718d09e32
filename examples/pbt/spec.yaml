# Afterwards, `rungway lineage` shows the schedule of parameters that trained the winner.
name: digits-pbt
metric: val_loss
max_steps: 30
space:
  lr:       {type: float, low: 1e-3, high: 1, log: true}
  dropout:  {type: float, low: 0, high: 0.5}
  width:    {type: int, low: 32, high: 256, step: 32}
  momentum: 0.9
  optimizer: sgd
trial:
  recipe: {model: mlp, data: digits}
scheduler: {name: pbt, population: 8, interval: 3, mutate: [lr, dropout]}
