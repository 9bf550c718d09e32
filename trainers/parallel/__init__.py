"""Trains one model over several ranks, with only torch and a process group.

Two conventions keep the gradients exact. Among the ranks of a stage and its data replicas, each
term of the loss has one owner and each gradient is a partial sum, though a rank may compute more
than it owns. Within a tensor-parallel group, activations and their gradients are replicated.
"""
