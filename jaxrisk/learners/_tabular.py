"""The usual steps for a table as it comes."""

from jaxrisk.learners._base import BaseLearner, LearnerLike
from jaxrisk.learners.compose._pipeline import pipeline
from jaxrisk.learners.steps._impute import impute
from jaxrisk.learners.steps._one_hot import one_hot
from jaxrisk.learners.steps._standardize import standardize


def tabular(last: LearnerLike) -> BaseLearner:
    """A learner for a table with text and gaps: `pipeline(impute(), standardize(), one_hot(), last)`.

    Args:
        last: any learner. It gets the numbers with mean 0 and variance 1, and the categories as 0 and 1.

    Returns:
        A learner whose model is a tuple with one entry for each of the four, and prints coefficients by name.

    >>> from jaxrisk.learners import ridge
    >>> x = {"age": [30, 40, None, 60], "city": ["Oslo", "Bern", "Oslo", None]}
    >>> tabular(ridge()).fit(0, x, [1.0, 2.0, 3.0, 4.0])[2].names
    ('age', 'city=Bern', 'city=Oslo')
    """
    return pipeline(impute(), standardize(), one_hot(), last)
