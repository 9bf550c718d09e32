"""Ray: starting it, placing workers on it, and sharing it between experiments."""
