"""From events to steps. Nothing here knows torch or a clock. docs/capture.md defines the terms."""
