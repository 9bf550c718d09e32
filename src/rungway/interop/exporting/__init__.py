"""An experiment, in the formats of other tools."""
