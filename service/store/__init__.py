"""The database: its tables, the one connection that writes, and the queries that read."""
