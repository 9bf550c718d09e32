# ASHA tunes a ResNet over four ranks: two pipeline stages, each with its images cut in two.
# On a machine with four GPUs, use `resources: {ranks: 4, gpus: 1}`.
name: resnet-on-four-ranks
metric: val_accuracy
mode: max
max_steps: 4
space:
  lr:    {type: float, low: 1e-3, high: 3e-2, log: true}
  width: {type: choice, values: [8, 16]}
  depth: 8
  batch_size: 128
  lr_schedule: cosine
trial:
  recipe: {model: resnet, data: digits}
resources: {ranks: 4, cpus: 0.5}
parallel: {layer: 2, spatial: 2, microbatches: 2}
scheduler: {name: asha, eta: 2}
limits: {trials: 4}
