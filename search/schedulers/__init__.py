"""Schedulers choose how far each trial trains."""
