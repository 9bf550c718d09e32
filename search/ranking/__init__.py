"""Compares and ranks results, under one objective or several."""
