# The most images a second under a latency limit, then the least CPU time within 10% of that.
# Where the workers can read their energy counters, put `energy` in place of `cpu_seconds`.
name: pipeline
objectives: {throughput: max, cpu_seconds: min}
tolerance: 10%
constraints: {latency_ms: {max: 60}}
max_steps: 1
space:
  cpus:           {type: int, low: 1, high: 2}
  threads:        {type: int, low: 1, high: 2}
  loader_workers: {type: int, low: 0, high: 2}
  batch_size:     {type: choice, values: [1, 2, 4, 8, 16, 32]}
  draft:          {type: choice, values: [false, true]}
  channels_last:  {type: choice, values: [false, true]}
forbid: threads > cpus
apply: [cpus, threads]
trial: {function: "serve:main"}
limits: {trials: 54, concurrent: 1}
