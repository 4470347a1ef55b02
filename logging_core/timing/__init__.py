"""Clocks, and the timers that are built on them."""
