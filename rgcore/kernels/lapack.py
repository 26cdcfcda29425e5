"""Float64 factorisations on the CPU, by the LAPACK that scipy ships.

Its routines are called through their C pointers, since scipy's own wrappers hold the GIL. They are
also a third faster than torch's on AMD processors. Fortran sees each tensor here as its transpose.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

_BLOCK = 32
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def _routine(name: str) -> Callable[..., None]:
    from scipy.linalg import cython_blas, cython_lapack

    capsule = (cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__)[name]
    return ctypes.CFUNCTYPE(None)(_pointer_of(capsule, _name_of(capsule)))


def _call(name: str, *arguments: str | int | float | Tensor) -> None:
    def by_reference(value: Any) -> Any:
        if isinstance(value, Tensor):
            return ctypes.c_void_p(value.data_ptr())
        if isinstance(value, str):
            return value.encode()
        # Little-endian, so 64 bits serve a LAPACK of either integer width.
        return ctypes.byref((ctypes.c_int64 if isinstance(value, int) else ctypes.c_double)(value))

    _routine(name)(*map(by_reference, arguments))


def _succeeds(name: str, *arguments: str | int | float | Tensor) -> bool:
    info = torch.zeros((), dtype=torch.int64, device="cpu")
    _call(name, *arguments, info)
    return not info


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float64, device="cpu")


def _dense(matrix: Tensor, columns: int, copy: bool = True) -> Tensor:
    """Every matrix passes through here: LAPACK would run past the end of a wrong one."""
    if matrix.ndim != 2 or matrix.shape[1] != columns or not 0 < matrix.numel() <= 2**31:
        raise ValueError(f"expected a matrix of {columns} columns, not {tuple(matrix.shape)}")
    layout = torch.contiguous_format
    return matrix.detach().to("cpu", torch.float64, copy=copy, memory_format=layout).contiguous()


def lower_gram(x: Tensor, plus: Tensor | None = None) -> Tensor:
    """x x^T + plus, in the lower triangle only. It may overwrite `plus`."""
    rows, columns = x.shape
    out = _empty(rows, rows) if plus is None else _dense(plus.view(rows, rows), rows, copy=False)
    form, x = ("N", x.T) if x.T.is_contiguous() else ("T", x)
    x, keep = _dense(x, x.shape[1], copy=False), float(plus is not None)
    _call("dsyrk", "U", form, rows, columns, 1.0, x, x.shape[1], keep, out, rows)
    return out


def is_positive_definite(lower: Tensor) -> bool:
    """Of a symmetric matrix, from its lower triangle, which it may overwrite."""
    n = len(lower)
    return _succeeds("dpotrf", "U", n, _dense(lower, n, copy=False), n)


def divide(change: Tensor, lower: Tensor) -> Tensor:
    """change @ L^-1"""
    n = len(lower)
    lower, out = _dense(lower, n, copy=False), _dense(change, n)
    _call("dtrsm", "L", "U", "N", "N", n, len(out), 1.0, lower, n, out, n)
    return out


class Tridiagonal:
    """The eigenvalues of a symmetric matrix, from its lower triangle, which it may overwrite."""

    def __init__(self, lower: Tensor) -> None:
        n = len(lower)
        bands, work = _empty(2, n).zero_(), n * _BLOCK // 2
        matrix = _dense(lower, n, copy=False)
        _succeeds("dsytrd", "U", n, matrix, n, *bands, _empty(n), _empty(work), work)
        self._scale = float(bands.abs().max()) or 1.0  # bisection squares the entries
        if not np.isfinite(self._scale):
            raise np.linalg.LinAlgError("the matrix is not finite")
        self._bands = bands / self._scale

    def eigenvalues(self) -> Tensor:
        """Ascending."""
        diagonal, beside = self._bands.clone()
        if not _succeeds("dsterf", len(diagonal), diagonal, beside):
            raise np.linalg.LinAlgError("the eigenvalues did not converge")
        return diagonal * self._scale

    def eigenvalue(self, index: int) -> float:
        """One of those, for a twentieth of the work."""
        from scipy.linalg import eigvalsh_tridiagonal

        diagonal, beside = self._bands.numpy()
        # Bisection cannot part eigenvalues that only rounding does, and scipy 1.12's needs two.
        if len(diagonal) > 1:
            with contextlib.suppress(np.linalg.LinAlgError):
                found = eigvalsh_tridiagonal(diagonal, beside[:-1], "i", (index, index))
                return float(found[0]) * self._scale
        return float(self.eigenvalues()[index])


class Lu:
    def __init__(self, square: Tensor) -> None:
        n = len(square)
        self._factors = _dense(square, n)
        self._pivots = torch.empty(n, dtype=torch.int64, device="cpu")
        self.singular = not _succeeds("dgetrf", n, n, self._factors, n, self._pivots)

    def divide(self, rows: Tensor) -> Tensor:
        """rows @ square^-1"""
        n = len(self._factors)
        out = _dense(rows, n)
        _succeeds("dgetrs", "N", n, len(out), self._factors, n, self._pivots, out, n)
        return out


class Lq:
    """wide = [L 0] Q^T, with a square orthogonal Q."""

    def __init__(self, wide: Tensor) -> None:
        m, n = sorted(wide.shape)
        self._reflectors, block = _dense(wide, n), min(m, 2 * _BLOCK)
        self._blocks = _empty(m, block)
        _succeeds("dgeqrt", n, m, block, self._reflectors, n, self._blocks, block, _empty(m, block))
        self.lower = self._reflectors[:, :m].tril()

    def turn(self, rows: Tensor) -> Tensor:
        """rows @ Q"""
        (m, n), block = self._reflectors.shape, self._blocks.shape[1]
        out = _dense(rows, n)
        q = (m, block, self._reflectors, n, self._blocks, block)
        _succeeds("dgemqrt", "L", "T", n, len(out), *q, out, n, _empty(len(out), block))
        return out
