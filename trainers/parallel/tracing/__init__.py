"""Finds out how a model computes, so that a rank can run a part of its unchanged `forward`.

A forward pass is seen as a sequence of nodes. A node is a call of a block, or an operation between
two blocks that takes a weight or an activation. Operations on the batch alone, such as building a
mask, are not nodes: every stage computes those for itself.
"""
