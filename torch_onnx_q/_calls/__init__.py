"""These modules read the torch calls that a model makes, so that a trace and a real run can name the same call."""
