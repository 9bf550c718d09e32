"""Preparation steps: the inputs that a function of the user computes."""
