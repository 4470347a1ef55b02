"""The page of `explog report`: text is laid out here, and report.js draws the charts."""
