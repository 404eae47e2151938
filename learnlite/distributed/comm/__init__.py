"""Talking to the other ranks: the world of a process group, and its two transports."""
