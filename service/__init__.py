"""The service: REST routes, the engine, the store, Ray, and the command line."""
