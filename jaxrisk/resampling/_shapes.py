"""The shape of an interval: from the rows' losses, or from the classes' counts."""

import math

import jax
import numpy as np

from jaxrisk._numerics.host import namespace, stop_gradient
from jaxrisk._numerics.masked import ratio, weighted_mean
from jaxrisk._pytree import Tree
from jaxrisk.losses._measure import Measure
from jaxrisk.losses._scores import ClassScore
from jaxrisk.plans._units import dense
from jaxrisk.resampling._intervals import Shape
from jaxrisk.resampling._moments import unit_sums


def of_losses(loss: Measure, values: jax.Array, weight: jax.Array, unit: jax.Array | None) -> Shape:
    """`unit` codes each row's group as a number below `n`; None makes every row a unit."""
    xp = namespace(values, weight)
    least, most = loss._traits.range
    values = xp.where(weight > 0, values, 0)
    weight = weight / weight.max()
    residual = unit_sums(weight * (values - weighted_mean(values, weight)), unit)
    mass = unit_sums(weight, unit)
    residual = ratio(residual, stop_gradient(xp.abs(residual).max()), 0)  # Or its cube might overflow.
    skewness = xp.sum(residual**3) / xp.maximum(xp.sum(residual**2), 1) ** 1.5
    units = mass.sum() ** 2 / xp.sum(mass**2)
    sizes = unit_sums(weight * xp.abs(values), unit)
    # Under normal noise, one squared loss passes this in about one sample of 200. It is 15% for 100 rows.
    heaviest = ratio(sizes.max(), sizes.sum(), 0)
    usual = xp.maximum((2 * xp.log(units) + 6) / units, 1.5 / units**0.5)
    if loss._traits.of_classes:  # A few errors hold most of such a loss as a rule, yet it grows only linearly.
        usual = xp.maximum(usual, 1 / 3)
    heaviest = xp.where((heaviest > usual) & math.isinf(most - least), heaviest, 0)
    return Shape(xp.full_like(units, least), xp.full_like(units, most), skewness, units, heaviest)


def of_score(score: Measure, y: Tree, weight: jax.Array, unit: jax.Array | None) -> tuple[Shape, jax.Array]:
    """Also the degrees of freedom that the classes allow: a score that weighs them alike rests on the rarest."""
    xp = namespace(*jax.tree.leaves(y), weight)
    infinite = xp.array(np.inf, float)
    zero = xp.zeros(())
    least, most = xp.array(score._traits.range, float)
    if not (isinstance(score, ClassScore) and score._traits.weighs_classes):
        return Shape(least, most, zero, infinite, zero), infinite
    codes = (y if score._column is None else y == score._column).astype(xp.int32)
    counted = (weight > 0).astype(float)
    if unit is not None:  # A group counts once for each class that it holds.
        pair = dense(codes, unit)
        counted = ratio(counted, unit_sums(counted, pair)[pair], 0)
    return of_counts(score, unit_sums(counted, codes))


def of_counts(score: Measure, counts: jax.Array) -> tuple[Shape, jax.Array]:
    """The same from the number of units in each class."""
    xp = namespace(counts)
    zero = xp.zeros(())
    least, most = xp.array(score._traits.range, float)
    variances = ratio(xp.ones_like(counts), counts, 0)
    degrees_of_freedom = variances.sum() ** 2 / xp.sum(variances**2 / xp.maximum(counts - 1, 1))  # Satterthwaite's.
    return Shape(least, most, zero, xp.sum(counts > 0, dtype=float) / variances.max(), zero), degrees_of_freedom
