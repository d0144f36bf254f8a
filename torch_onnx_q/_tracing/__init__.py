"""The state of a trace, and what the rows of the operator table do in it."""
