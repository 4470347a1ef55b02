"""The run that is open in a script: its rows, config, sources, output and checkpoints."""
