"""`parallel: auto`: predicts every layout's cost, times the best few, and stores the ranking."""
