"""An operator's handler uses these modules to record primitives in the running trace."""
