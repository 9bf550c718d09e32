"""Starting a search from a user's machine and following it, for the commands and for Python."""
