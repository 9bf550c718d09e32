# ASHA tunes a U-Net, with each image cut into two tiles. Only the last two keys say so.
# On a machine with four GPUs, use `resources: {ranks: 4, gpus: 1}` and `spatial: 4`.
name: unet-on-two-ranks
metric: val_iou
mode: max
max_steps: 4
space:
  lr:    {type: float, low: 3e-3, high: 3e-2, log: true}
  width: {type: choice, values: [4, 8]}
  size: 32
trial: {function: "train:main"}
scheduler: {name: asha, eta: 2}
limits: {trials: 4}
resources: {ranks: 2}
parallel: {spatial: 2}
