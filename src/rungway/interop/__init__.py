"""Importing other tools' sweeps, and exporting results to their formats."""
