"""What a search's results say about its parameters."""
