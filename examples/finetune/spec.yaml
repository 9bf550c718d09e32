# Teaches a small chat model to write cron schedules. It downloads 270 MB, and needs the extra
# `finetune`. The chats are made from a few templates.
name: finetune
metric: val_loss
max_steps: 9
space:
  lr: {type: float, low: 1e-4, high: 5e-3, log: true}
  lora_rank: {type: choice, values: [2, 4, 8]}
  batch_size: {type: choice, values: [2, 4]}
  lr_schedule: linear
trial:
  recipe: {name: finetune, model: HuggingFaceTB/SmolLM2-135M-Instruct, data: chats.jsonl, epochs: 1}
limits: {trials: 9}
