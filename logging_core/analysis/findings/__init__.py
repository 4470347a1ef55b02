"""The rules of diagnosis. Each is a function from a run to its findings."""
