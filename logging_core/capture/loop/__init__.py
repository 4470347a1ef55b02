"""From the events of a training loop to its steps. Nothing here knows torch or reads a clock."""
