"""From calls into torch to events. It is imported when the script has imported torch."""
