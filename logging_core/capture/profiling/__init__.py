"""`--profile`: runs torch's profiler for a few steps, and turns its trace into a few figures."""
