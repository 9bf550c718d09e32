"""The service's side of `rungway doctor`, which runs the checks as short experiments."""
