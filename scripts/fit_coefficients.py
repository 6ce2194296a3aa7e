"""Fits the polynomials of the math functions, and prints the module that holds them.

python scripts/fit_coefficients.py > mfusion_backend/codegen/functions/coefficients.py
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mpmath as mp
import numpy

type Real = Any  # an `mpmath.mpf`
type Curve = Callable[[Real], Real]

mp.mp.prec = 200
GRID_POINTS = 300
DIGITS = {"float32": 24, "float64": 53}


@dataclass(frozen=True)
class Fit:
    """A polynomial P in one variable, which its comment defines."""

    name: str
    comment: str
    interval: tuple[float, float]
    target: Curve
    weight: Curve  # turns an error of P into a relative error of the function
    tolerance: float  # in units of 2**-digits; the fewest terms that meet it are used
    dtypes: tuple[str, ...] = tuple(DIGITS)


def odd_series(name: str, function: Curve, end: float, tolerance: float) -> Fit:
    def target(z: Real) -> Real:
        return (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z

    def weight(z: Real) -> Real:
        return z * mp.sqrt(z) / function(mp.sqrt(z))

    comment = f"{name.lower()}(x) = x + x^3 P(x^2) for |x| <= {end}"
    return Fit(name, comment, (0, end**2), target, weight, tolerance)


def atanh_ratio(z: Real) -> Real:
    return mp.atanh(mp.sqrt(z)) / mp.sqrt(z)


def erfc_correction(v: Real) -> Real:
    u = v + 0.5
    x = 3 * u / (1 - u)
    return (mp.erfc(x) * mp.exp(x * x) * (1 + 2 * x) - 1) / u


def erfc_fit(dtype: str, end: float) -> Fit:
    comment = "erfc(x) = exp(-x^2) (1 + u P(u - 1/2)) / (1 + 2x) for u = x / (x + 3)"
    interval = (-0.5, end / (end + 3) - 0.5)
    return Fit("ERFC", comment, interval, erfc_correction, lambda v: v + 0.5, 0.3, (dtype,))


HALF_LN2 = 0.3467
LOG_END = 0.1716**2  # of s^2, where s = (m - 1) / (m + 1) and m is within a factor sqrt(2) of 1
QUADRANT = 0.83  # beyond pi / 4, because a large argument's quadrant comes from a rounded product

FITS = (
    Fit(
        "EXP",
        "exp(x) = 1 + x + x^2 P(x) for |x| <= log(2) / 2",
        (-HALF_LN2, HALF_LN2),
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: x**2 / abs(mp.expm1(x)),
        0.3,
    ),
    Fit(
        "EXP2",
        "2^x = 1 + x P(x) for |x| <= 1/2",
        (-0.5, 0.5),
        lambda x: (2**x - 1) / x,
        lambda x: abs(x) / 2**x,
        0.3,
    ),
    Fit(
        "LOG",
        "2 atanh(s) = 2s + s^3 P(s^2) for |s| <= 3 - sqrt(8)",
        (0, LOG_END),
        lambda z: 2 * (atanh_ratio(z) - 1) / z,
        lambda z: z / 2,
        0.1,
    ),
    Fit(
        "LONG_LOG",
        "2 atanh(s) = 2s + 2/3 s^3 + s^5 P(s^2), with the further digits that pow needs",
        (0, LOG_END),
        lambda z: 2 * (atanh_ratio(z) - 1 - z / 3) / z**2,
        lambda z: z**2 / 2,
        2**-12,
    ),
    odd_series("SIN", mp.sin, QUADRANT, 0.3),
    Fit(
        "COS",
        f"cos(x) = 1 + x^2 P(x^2) for |x| <= {QUADRANT}",
        (0, QUADRANT**2),
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)),
        0.3,
    ),
    odd_series("TAN", mp.tan, QUADRANT, 0.3),
    odd_series("ASIN", mp.asin, 0.5, 0.2),
    odd_series("ATAN", mp.atan, 1, 0.3),
    odd_series("SINH", mp.sinh, 1, 0.3),
    odd_series("TANH", mp.tanh, 0.1734, 0.3),
    Fit(
        "ERF_EXPONENT",
        "erf(x) = 1 - exp(-x - x P(x)) for 0 <= x <= 4",
        (0, 4),
        lambda x: -mp.log(mp.erfc(x)) / x - 1,
        lambda x: x * mp.erfc(x) / mp.erf(x),
        0.3,
        ("float32",),
    ),
    Fit(
        "ERF",
        "erf(x) = x + x P(x^2) for |x| <= 1",
        (0, 1),
        lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
        lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
        0.3,
        ("float64",),
    ),
    erfc_fit("float32", 10.1),
    erfc_fit("float64", 27.3),
)


def remez(
    xs: list[Real], ys: list[Real], weights: list[Real], terms: int
) -> tuple[list[Real], Real]:
    """The polynomial with the least weighted error on the points, and that error."""
    chosen = [round((i + 0.5) * len(xs) / (terms + 1)) for i in range(terms + 1)]
    for _ in range(40):
        rows = [
            [*(xs[i] ** power for power in range(terms)), (-1) ** turn / weights[i]]
            for turn, i in enumerate(chosen)
        ]
        *coefficients, level = mp.lu_solve(mp.matrix(rows), mp.matrix([ys[i] for i in chosen]))
        errors = [
            w * (y - mp.polyval(coefficients[::-1], x))
            for x, y, w in zip(xs, ys, weights, strict=True)
        ]
        sizes = [abs(error) for error in errors]
        if max(sizes) <= 1.01 * abs(level):
            break
        runs = itertools.groupby(range(len(xs)), key=[error > 0 for error in errors].__getitem__)
        chosen = [max(run, key=sizes.__getitem__) for _, run in runs]
        while len(chosen) > terms + 1:
            chosen.pop(0 if sizes[chosen[0]] < sizes[chosen[-1]] else -1)
    return coefficients, max(sizes)


def solve(fit: Fit, dtype: str) -> list[float]:
    low, high = map(mp.mpf, fit.interval)
    angles = (mp.pi * (i + 0.5) / GRID_POINTS for i in range(GRID_POINTS))
    xs = [low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles]
    ys, weights = [fit.target(x) for x in xs], [fit.weight(x) for x in xs]
    allowed = fit.tolerance * 2.0 ** -DIGITS[dtype]
    attempts = (remez(xs, ys, weights, terms) for terms in itertools.count(2))
    exact = next(coefficients for coefficients, error in attempts if error <= allowed)
    # Each coefficient is rounded in turn, and those after it make up for the rounding.
    basis = numpy.vander(numpy.array(xs, float), len(exact), increasing=True)
    basis *= numpy.array(weights, float)[:, None]
    rounded = []
    for power in range(len(exact)):
        rounded.append(float(numpy.dtype(dtype).type(exact[power])))
        stand_in = numpy.linalg.lstsq(basis[:, power + 1 :], basis[:, power], rcond=1e-6)[0]
        for higher, share in enumerate(stand_in, power + 1):
            exact[higher] += share * (exact[power] - rounded[power])
    return rounded


def main() -> None:
    print('"""Minimax polynomials, lowest power first. Written by scripts/fit_coefficients.py."""')
    print("\nimport torch")
    for (name, comment), fits in itertools.groupby(FITS, key=lambda fit: (fit.name, fit.comment)):
        print(f"\n# {comment}\n{name} = {{")
        for fit in fits:
            for dtype in fit.dtypes:
                print(f"    torch.{dtype}: (")
                for coefficient in solve(fit, dtype):
                    print(f"        {numpy.dtype(dtype).type(coefficient)!s},")
                print("    ),")
        print("}")


if __name__ == "__main__":
    main()
