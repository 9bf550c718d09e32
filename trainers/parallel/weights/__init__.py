"""Models that are built without memory, and where their weights come from."""
