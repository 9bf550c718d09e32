"""Running a search without workers: the simulator, and plans."""
