"""The runners of function and command trials. A recipe is a function that Rungway supplies."""
