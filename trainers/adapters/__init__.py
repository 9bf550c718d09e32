"""Runs code that was written for another tool as a function trial."""
