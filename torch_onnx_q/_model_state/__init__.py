"""These modules find what a model remembers between calls, and make that an input and an output."""
