"""Explorers choose the parameters of a population's clones."""
