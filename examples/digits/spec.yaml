# A small network on scikit-learn's handwritten digits. `make demo` runs this.
name: digits
metric: val_accuracy
mode: max
max_steps: 27
space:
  lr:           {type: float, low: 1e-4, high: 3e-1, log: true}
  width:        {type: int, low: 32, high: 256, step: 32}
  depth:        {type: int, low: 1, high: 3}
  dropout:      {type: float, low: 0, high: 0.4}
  optimizer:    {type: choice, values: [sgd, adamw]}
  momentum:     {type: float, low: 0.5, high: 0.99, when: {optimizer: [sgd]}}
  weight_decay: {type: float, low: 1e-6, high: 1e-2, log: true}
  batch_size: 64
trial:
  recipe: {model: mlp, data: digits}
scheduler: {name: asha, min_steps: 3}
limits: {trials: 81}
