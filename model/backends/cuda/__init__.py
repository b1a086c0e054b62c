"""The CUDA back end: Triton kernels, replayed as CUDA graphs. Start reading at backend.py.

In a kernel, lower-case arguments are pointers or numbers given at each launch, and upper-case ones are compiled in.
A mask such as `(n < N) | (N % BLOCK == 0)` is known to be true for the standard shapes, so the compiler removes it.
"""
