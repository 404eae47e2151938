"""What everything else stands on: the world, the device, random state, signals and torch's private interfaces."""
