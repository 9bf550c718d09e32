"""The command line. Every command is a client of the REST API."""
