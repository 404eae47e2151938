"""The loaders, their batches, and each rank's share of them."""
