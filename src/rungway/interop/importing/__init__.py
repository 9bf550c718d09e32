"""Other tools' sweep files, as specs. Whatever is not carried over is named."""
