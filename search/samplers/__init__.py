"""Samplers choose the parameters of new trials."""
