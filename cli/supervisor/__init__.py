"""The process of `explog run`: it starts the script, feeds the sinks and ends the logs."""
