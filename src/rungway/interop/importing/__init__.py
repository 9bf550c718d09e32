"""Converting other tools' sweep files to specs, with a note of whatever is not carried over."""
