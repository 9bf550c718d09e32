name: unchanged-script
metric: val_accuracy
mode: max
max_steps: 9
space:
  alpha: {type: float, low: 1e-6, high: 1, log: true}
trial:
  command: [python, train.py, "--alpha={alpha}"]
  metrics: {val_accuracy: 'validation accuracy', train_percent: 'train'}
limits: {trials: 9}
