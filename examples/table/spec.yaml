# Searches a table's preparation together with a model of it. It needs the extras `tables` and `pandas`.
name: wine
metric: val_loss
max_steps: 27
inputs:
  wines: {function: "prepare:wines", params: [logarithms]}
space:
  logarithms: {type: choice, values: [false, true]}
  lr:         {type: float, low: 1e-4, high: 1e-1, log: true}
  width:      {type: int, low: 8, high: 128, log: true}
  batch_size: 16
trial:
  recipe: {model: mlp, data: table, data_file: wines, target: cultivar}
limits: {trials: 30}
