"""Getting rows to sinks."""
