"""Leagues: a population that is rated by its games against frozen snapshots of itself."""
