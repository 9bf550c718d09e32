"""Reinforcement learning: the `impala` recipe, for environments and for two-player games."""
