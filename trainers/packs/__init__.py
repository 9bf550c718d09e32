"""Training many trials of a recipe at once, in one worker."""
