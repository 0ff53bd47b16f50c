"""Moving bytes between files and memory."""
