"""The README's job: validate a logistic model of diabetes patients, and draw the result in validation.png."""

from sklearn.datasets import load_diabetes

import jaxrisk
from jaxrisk import learners, plot

x, progression = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
learner = learners.tabular(learners.logistic())  # Imputes, scales and encodes.
result = jaxrisk.validate(0, learner, x, progression > 200)
print(result)
plot.validation(result).savefig("validation.png")
