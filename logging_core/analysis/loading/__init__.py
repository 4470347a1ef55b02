"""Makes a `Run`: blocks are parsed and stored, restarts resolved, and ranks merged."""
