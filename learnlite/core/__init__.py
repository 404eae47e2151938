"""The loop and all that it needs in a world of one."""
