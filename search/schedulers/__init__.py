"""Schedulers choose how far each trial trains: ASHA, Hyperband (and so BOHB), or to the end."""
