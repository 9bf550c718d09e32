"""The built-in trainer, models and data sets."""
