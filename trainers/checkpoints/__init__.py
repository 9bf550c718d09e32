"""Saving a trial's state and files, and restoring them."""
