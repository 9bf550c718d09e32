"""The trial that tunes collectives. Stored specs name it by this path."""
