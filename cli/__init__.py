"""The `explog` command."""
