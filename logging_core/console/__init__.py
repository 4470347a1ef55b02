"""Finds the metrics in console output, as it is printed or in a saved file."""
