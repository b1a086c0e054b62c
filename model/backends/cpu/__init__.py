"""The CPU back end: integer matrix products and attention, compiled by Numba."""
