"""Turning what a user hands over into a checked spec and an archive of its code."""
