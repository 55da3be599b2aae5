"""Sharding that fusestep does itself."""
