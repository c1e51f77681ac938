"""Resampling without a learner: the bootstrap of a statistic, integrals, and any function of a split."""
