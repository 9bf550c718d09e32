"""The former path of `recipes.impala`, which users' pickled agents still name."""
