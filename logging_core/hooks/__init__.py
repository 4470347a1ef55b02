"""What explog changes in a script's process, and the hooks that turn what it sees into events."""
