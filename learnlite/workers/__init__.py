"""Start ranks from a notebook or a plain script, send them work, and bring its results back."""
