name: rosenbrock
metric: loss
max_steps: 9
space:
  lr:       {type: float, low: 1e-5, high: 1e-2, log: true}
  momentum: {type: float, low: 0, high: 0.95, step: 0.05}
trial:
  command: [python, train.py, "--lr={lr}", "--momentum={momentum}"]
  resumable: true
limits: {trials: 18}
