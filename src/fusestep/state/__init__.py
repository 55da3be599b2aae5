"""The tensors that an optimizer keeps for each parameter: their shapes, their conversion and their checkpoints."""
