"""Saved models and checkpoints: when they are written, and their format."""
