"""How the ranks' results of a loss or metric add up to what one process would get. Start at `merger.py`."""
