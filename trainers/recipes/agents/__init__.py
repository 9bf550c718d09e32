"""What the recipes that train agents share: environments, actors, and their exchanges."""
