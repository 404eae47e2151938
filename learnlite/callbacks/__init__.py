"""The built-in callbacks. None of them asks whether it is distributed."""
