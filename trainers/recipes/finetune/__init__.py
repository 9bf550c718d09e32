"""The `finetune` recipe: LoRA adapters on one frozen language model."""
