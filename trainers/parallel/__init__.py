"""Trains one model over several ranks. It needs only torch and a process group.

Two conventions keep the gradients exact. Among the ranks of a stage, and its data replicas, each
value of the loss has one owner and each gradient is a partial sum; a rank may compute more than it
owns. Across tensor-parallel lanes, activations and their gradients are whole and equal.
"""
