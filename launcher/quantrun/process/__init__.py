"""What one process knows of itself and sets up for itself: environment, host, logs, memory and torch's settings."""
