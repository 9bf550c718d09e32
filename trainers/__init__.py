"""Everything that runs on a worker. It needs neither the service nor Ray."""
