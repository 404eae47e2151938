"""`to_distributed(shard=True)`. Start at `strategy.py`; nothing else in learnlite needs this folder."""
