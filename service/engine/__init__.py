"""Turns workers' reports and users' requests into transactions."""
