"""The CPU back end: integer matrix products and fp16 attention, compiled by Numba."""
