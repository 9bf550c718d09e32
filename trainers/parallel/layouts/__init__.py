"""`parallel: auto`: predicts every layout, tries the best few, and remembers the ranking."""
