"""The training loop and all that it needs in one process. Start at `run.py`."""
