"""Decides what to train next. Nothing here touches a database, a network or a clock."""
