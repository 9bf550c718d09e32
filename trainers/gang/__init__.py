"""A trial on several ranks: how they find each other, keep in step, and stop together."""
