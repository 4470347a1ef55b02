"""Renders what analysis has worked out, for terminals and browsers."""
