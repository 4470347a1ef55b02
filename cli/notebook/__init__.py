"""What a notebook calls: `explog.capture`, `explog.read` and `explog.runs`."""
