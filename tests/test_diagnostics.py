import html
import re
from pathlib import Path

import numpy as np
import pytest

import jaxrisk
from jaxrisk import _diagnostics, learners, losses, plans
from tests.helpers import KEY, regression


def test_one_sentence_serves_the_warning_the_printed_note_and_the_html():
    x, y = regression()
    with pytest.warns(jaxrisk.RiskWarning, match="replicates were skipped") as caught:
        result = jaxrisk.cross_validate(
            KEY, learners.lda(), x, np.arange(len(y)) < 4, loss=losses.auc, plan=plans.KFold(10)
        )
    (warning,) = caught
    assert warning.filename == __file__
    assert f"Note: {warning.message}" in repr(result) and html.escape(str(warning.message)) in result._repr_html_()


def test_the_table_is_the_only_source_of_warnings_and_has_no_unused_kind():
    table = Path(_diagnostics.__file__)
    others = "".join(path.read_text() for path in table.parent.rglob("*.py") if path != table)
    assert "warnings.warn" not in others
    used = {*re.findall(r'"(\w+)"', others + table.read_text().split("\n}\n")[1]), *_diagnostics.CANDIDATE_CHECKS}
    used |= {kind for subject in used for kind in _diagnostics.troubles(subject)}
    assert set(_diagnostics.DIAGNOSTICS) <= used
