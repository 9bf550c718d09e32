"""`rungway check`: train a trial straight, then again with pauses, and compare."""
