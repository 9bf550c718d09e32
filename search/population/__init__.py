"""Population-based training (PBT), PB2 and leagues.

`scheduler.py` chooses which members are replaced by clones (PBT's exploit step), an explorer in
`pbt.py` or `pb2.py` chooses a clone's parameters, and `search.py` applies the experiment's limits.
"""
