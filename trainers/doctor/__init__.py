"""The checks of `rungway doctor`, which run on the workers as ordinary trials."""
