"""Exporting an experiment to the formats of other tools."""
