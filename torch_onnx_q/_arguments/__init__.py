"""These modules hold what the user passed to `export`, in the forms that the stages need."""
