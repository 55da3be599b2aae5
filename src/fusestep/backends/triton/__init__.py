"""The back end for NVIDIA and AMD GPUs."""
