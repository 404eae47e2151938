"""Several ranks on torch.distributed: finding them, talking to them, and keeping their models equal."""
