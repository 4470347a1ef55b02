"""From a log to its summary and findings. Nothing here prints."""
