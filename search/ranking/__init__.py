"""Comparing results, under one objective or several."""
