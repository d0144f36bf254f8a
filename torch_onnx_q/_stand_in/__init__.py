"""A stand-in is a shallow copy of the user's model, which is run and traced so that the model never changes."""
