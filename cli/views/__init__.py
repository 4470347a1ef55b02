"""Rendering of summaries for terminals and browsers."""
