"""The apex recipe: Q-learning from a prioritised replay memory."""
