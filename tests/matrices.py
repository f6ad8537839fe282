"""Test matrices, and LAPACK's ratios, which a right result keeps under 30."""

import numpy as np

DTYPES = ["float32", "float64", "complex64", "complex128"]
MODELS = ["recursive", "iterative", "blocked", "overlap"]


def normal(shape, dtype="float64", seed=0):
    real, imaginary = np.random.default_rng(seed).standard_normal((2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def positive_definite(n, dtype="float64", condition=10.0, seed=0):
    """Eigenvalues fall geometrically from 1, as in LAPACK's tests."""
    q = np.linalg.qr(normal((n, n), np.promote_types(dtype, "float64"), seed))[0]
    a = (q * np.geomspace(1, 1 / condition, n)) @ q.conj().T
    return ((a + a.conj().T) / 2).astype(dtype)


def eps(dtype):
    return float(np.finfo(dtype).eps) / 2


def _wide(x):
    return x.astype(np.promote_types(x.dtype, "float64"))


def factor_ratio(a, lower_factor):
    size = float(np.abs(a).max())
    factor, scaled = _wide(lower_factor) / np.sqrt(size), _wide(a) / size
    error = np.linalg.norm(factor @ factor.conj().T - scaled, 1)
    return error / (len(a) * np.linalg.norm(scaled, 1) * eps(a.dtype))


def solve_ratio(a, x, b):
    size = float(np.abs(a).max())
    scaled = _wide(a) / size
    errors = np.abs(_wide(b) / size - scaled @ _wide(x)).sum(0) / np.abs(_wide(x)).sum(0)
    return errors.max() / (np.linalg.norm(scaled, 1) * eps(x.dtype))


def only(a, lower, filler=np.nan):
    """One triangle, with rubbish in the other."""
    keep = np.tri(len(a), dtype=bool)
    return np.where(keep if lower else keep.T, a, filler).astype(a.dtype)


def with_values(values, shape, dtype="float64", seed=0):
    """A matrix with these singular values and random vectors."""
    wide = np.promote_types(dtype, "float64")
    u, v = (np.linalg.qr(normal((side, len(values)), wide, seed + i))[0] for i, side in enumerate(shape))
    return ((u * values) @ v.conj().T).astype(dtype)


def svd_ratios(a, u, s, vh):
    """Of the residual and of each side's orthogonality. A right result keeps them under 50."""
    ulp, count = 2 * eps(a.dtype), len(s)
    size = max(float(np.abs(a.real).max()), float(np.abs(a.imag).max())) or 1.0
    scaled, u, vh = _wide(a) / size, _wide(u), _wide(vh)
    error = np.linalg.norm(scaled - (u[:, :count] * (_wide(s) / size)) @ vh[:count], 1)
    return np.array(
        [
            error / ((np.linalg.norm(scaled, 1) or ulp**2) * max(a.shape) * ulp),
            np.linalg.norm(u.conj().T @ u - np.eye(u.shape[1]), 1) / (len(u) * ulp),
            np.linalg.norm(vh @ vh.conj().T - np.eye(len(vh)), 1) / (vh.shape[1] * ulp),
        ]
    )
