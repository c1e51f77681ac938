import runpy
from pathlib import Path

import numpy as np

from jaxrisk import learners
from tests.helpers import regression

STUDY = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "studies" / "real_tables.py"))


def test_the_study_runs_on_real_tables():
    results = STUDY["main"](["--tables", "2", "--learners", "constant"])
    assert [case[0] for cases in results.values() for case in cases] == ["agree"] * 4


def test_the_study_notices_a_wrong_answer():
    wrong, (x, y) = STUDY["METHODS"]["ridge(1)"]._replace(learner=learners.constant()), regression(40, 30)
    assert STUDY["judged"](wrong, x, y, np.ones(40), STUDY["SHAPES"][x.shape])[0] == "silently off"
