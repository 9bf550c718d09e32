# ASHA tunes a small Llama, as two pipeline stages. Only the last two keys say how it is split.
# On a machine with two GPUs, use `resources: {ranks: 2, gpus: 1}`.
name: llama-on-two-ranks
metric: val_loss
max_steps: 4
space:
  lr:     {type: float, low: 1e-3, high: 3e-2, log: true}
  warmup: {type: int, low: 1, high: 10}
  width:  {type: choice, values: [32, 64]}
trial: {function: "train:main"}
scheduler: {name: asha, eta: 2}
limits: {trials: 4}
resources: {ranks: 2}
parallel: {layer: 2, microbatches: 2}
