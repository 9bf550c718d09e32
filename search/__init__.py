"""The search: decides which trial trains next, and how far.

Events (`events.py`) go in and decisions (`search.py`) come out; `factory.py` builds a search from a
spec. Nothing here touches a database, a network or a clock, so the service and the simulator run
the same code.
"""
