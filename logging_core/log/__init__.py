"""Log format 1: how it is written, locked, read and followed."""
