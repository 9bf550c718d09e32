# LeNet on Fashion-MNIST. The workers need Debian's dataset-fashion-mnist, or a `data_dir`.
name: fashion-lenet
metric: val_accuracy
mode: max
max_steps: 9
space:
  lr:         {type: float, low: 1e-4, high: 1e-2, log: true}
  dropout:    {type: float, low: 0, high: 0.5}
  batch_size: {type: choice, values: [64, 128, 256]}
  optimizer: adam
trial:
  recipe: {model: lenet, data: fashion-mnist}
limits: {trials: 20, time: 10m}
