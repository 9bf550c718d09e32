"""Loading users' samplers and schedulers, and checking that they behave."""
