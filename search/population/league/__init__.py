"""Leagues: PBT in which members are rated by their games against frozen snapshots."""
