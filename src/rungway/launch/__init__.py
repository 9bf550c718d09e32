"""Starting an experiment and watching it to its end, for `rungway run` and `rungway.run`."""
