"""Population-based searches: PBT, PB2 and leagues."""
