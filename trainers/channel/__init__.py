"""How a worker talks to the service: getting jobs, sending reports and waiting out outages."""
