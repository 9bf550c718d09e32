"""The supervised recipe: its data sets, batches and training loop."""
