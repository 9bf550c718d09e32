"""The worker process, and the slot that starts and supervises it."""
