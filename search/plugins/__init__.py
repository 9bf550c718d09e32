"""Loads users' samplers and schedulers, and keeps their errors inside their experiment."""
