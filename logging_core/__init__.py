"""Everything but the command line and the concrete sinks."""
