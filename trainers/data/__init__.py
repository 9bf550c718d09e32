"""One copy of a data set for all the workers of a node. It loads neither torch nor NumPy itself."""
