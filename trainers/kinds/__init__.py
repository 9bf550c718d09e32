"""The kinds of trial. A recipe is a function that Rungway supplies."""
