"""One training loop for any hardware."""
