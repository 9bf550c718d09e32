"""The command line. `main` and `admin` declare the commands, and the other modules run them."""
