"""What the script already reports: printed metrics, calls to other loggers, and its arguments."""
