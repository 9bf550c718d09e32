name: distilgpt2
metric: eval_loss
max_steps: 4
space:
  lr:           {type: float, low: 1e-5, high: 1e-2, log: true}
  weight_decay: {type: float, low: 0, high: 0.3}
trial: {function: "train:main"}
scheduler: {name: asha, eta: 2}
limits: {trials: 4}
