import numpy as np
from numpy.testing import assert_allclose
from scipy.special import log_softmax, logsumexp

import jaxrisk
from jaxrisk import learners
from tests.helpers import KEY


def test_an_average_keeps_the_digits_of_tiny_probabilities():
    x = np.c_[np.zeros(4), [-20.0, -50, -100, -1000]]
    members = {k: jaxrisk.Learner(lambda *_: (), lambda model, x, k=k: k * x) for k in (1, 2)}
    learner = jaxrisk.averaged(members, loss=jaxrisk.losses.log_loss, weights=[0.25, 0.75])
    expected = logsumexp([log_softmax(k * x, axis=1) for k in members], axis=0, b=[[[0.25]], [[0.75]]])
    assert_allclose(learner.predict(learner.fit(KEY, x, [0, 1, 0, 1]), x), expected, rtol=1e-5, atol=1e-6)


def test_tiny_shares_keep_their_order_above_a_share_of_none():
    learner = learners.constant(6)
    shares = np.array([0, 1e-30, 1e-20, 1e-9, 1e-6, 1])
    (logits,) = learner.predict(learner.fit(KEY, np.zeros(6), np.arange(6), shares), [0.0])
    assert np.all(np.diff(logits) > 0)
    assert_allclose(np.exp(logits)[[0, 4, 5]], [np.finfo(np.float32).eps, 1e-6, 1], rtol=1e-4)
