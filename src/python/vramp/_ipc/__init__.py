"""Objects that processes share by name."""
