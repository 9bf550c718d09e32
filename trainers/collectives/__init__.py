"""The former path of `parallel.collectives`, which stored specs still name."""
