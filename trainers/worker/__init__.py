"""The worker process, its line to the service, and the slot that supervises it."""
