"""The former path of `recipes.agents`, which users' pickled agents still name."""
