"""Holding a scheduler to an experiment's limits, and repeating its trials."""
