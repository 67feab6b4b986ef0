"""Selection of a model from the log."""
