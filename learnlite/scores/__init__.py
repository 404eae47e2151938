"""The metrics, and how losses and metrics merge over ranks and batches."""
