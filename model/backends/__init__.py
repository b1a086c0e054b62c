"""The back ends: plain PyTorch, Triton for CUDA and Numba for the CPU."""
