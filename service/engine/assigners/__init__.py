"""The ways in which an experiment's jobs are assigned to its workers."""
