"""Makes a `Run`: blocks are parsed and stored, counts straightened, and ranks merged."""
