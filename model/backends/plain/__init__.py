"""The plain back end: fp32 PyTorch on any device, and the twin that the kernels are compared with.

A library chooses its kernel, and with it the order of a sum, by the shapes that it is given. So a step is cut into
tiles of fixed shapes, padded where necessary, and a row's result does not depend on what shares its step.
"""

from model.backends.plain.backend import PlainBackend

__all__ = ["PlainBackend"]
