"""The page of `explog report`: text is laid out here, and its scripts draw the charts."""
