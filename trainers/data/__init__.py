"""Shares one copy of a data set among a node's workers, without importing torch or NumPy."""
