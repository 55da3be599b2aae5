"""The back end for Apple GPUs."""
