"""A folder for the PYTHONPATH of a sweep's script, in which `wandb` wraps the real package."""
