"""These tools classify, flatten and compare the values that a model takes and returns."""
