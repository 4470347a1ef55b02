"""Threads that look at the training from the side."""
