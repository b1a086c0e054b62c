"""The networks as plain PyTorch modules, and the operations that they are made of."""
