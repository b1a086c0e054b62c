"""The decorators that compile kernels, and their cache on disk."""

import contextlib
import functools
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from numba import njit
from numba.core.caching import FunctionCache
from numba.extending import register_jitable

from model.backends.cpu.instructions import INSTRUCTIONS

log = logging.getLogger("gpt2")

Function = TypeVar("Function", bound=Callable[..., Any])

# No GIL, reference counts or exceptions. A kernel thus cannot allocate.
OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def source_digest() -> str:
    """Covers all that is compiled into the kernels: this package, the constants in step.py and the instructions."""
    package = Path(__file__).parent
    files = [*sorted(package.glob("*.py")), package.parent / "step.py"]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files)) + repr(INSTRUCTIONS).encode()).hexdigest()


@functools.cache
def announce_compilation() -> None:
    log.info("Compiling the CPU kernels, which takes some seconds. Later starts will find them cached.")


class KernelCache(FunctionCache):  # type: ignore[misc]
    """Numba's cache, except that a fault in it costs only a compilation."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file._source_stamp = source_digest()  # Numba's own stamp covers only the function's file

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            compiled = super().load_overload(signature, context)
        except Exception as error:  # unpickling a damaged file can raise anything
            log.warning("The cached CPU kernels cannot be read, so they are compiled again: %r", error)
            self._drop_index()
            return None
        if compiled is None:
            announce_compilation()
        return compiled

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception as error:
            log.warning("The CPU kernels cannot be cached, so the next start will compile them again: %r", error)
            self._drop_index()  # it is written first, and may now name a file of older code

    def _drop_index(self) -> None:
        with contextlib.suppress(OSError):
            Path(self._cache_file._index_path).unlink()


def kernel(function: Function) -> Function:
    """A function that only other kernels call."""
    return cast(Function, njit(function, no_cpython_wrapper=True, **OPTIONS))


def shared(function: Function) -> Function:
    """A kernel that Python can also run as it is written."""
    return cast(Function, register_jitable(**OPTIONS)(function))


def inlined(function: Function) -> Function:
    """A kernel that becomes part of its caller. A call would copy its tuples, and Numba would compile it twice over."""
    return cast(Function, njit(function, inline="always"))


def entry_point(function: Function) -> Function:
    """A kernel that Python calls. It is cached on disk, with all that it calls."""
    dispatcher = njit(function, **OPTIONS)
    try:
        dispatcher._cache = KernelCache(function)
    except RuntimeError:  # none of Numba's folders can be written
        log.warning("Each start compiles %s again: set NUMBA_CACHE_DIR to a writable folder.", function.__name__)
    return cast(Function, dispatcher)
