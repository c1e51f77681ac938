import numpy as np


def assert_readings(found, recording, corrected=(), loose=False):
    """Paths that begin with one of `corrected` need only keep their type."""
    for path, recorded in recording.items():
        if not isinstance(recorded, dict):
            assert path.startswith(corrected) or found[path] == recorded, path
            continue
        assert found[path]["type"] == recorded["type"], path
        if path.startswith(corrected):
            continue
        expected = np.array(recorded["values"], float)
        # An SVM's tolerance is on its margins, and leaves its dual coefficients less sure.
        share = 5e-3 if loose and path.endswith("dual_coef") else 2e-4
        size = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        # The floor is for values that are 0 but for rounding, such as a fit's own calibration intercept.
        tolerance = max(share * size, 2e-6)
        values = np.array(found[path]["values"], float)
        # In one replicate of a hundred, rounding may swap two rows or take one across a threshold.
        is_off = ~np.isclose(values, expected, 1e-3, tolerance, equal_nan=True)
        is_rough = is_off.mean() < 0.015 or path.startswith(".net_benefit")
        np.testing.assert_allclose(values, expected, 5e-3 if is_rough else 1e-3, tolerance, err_msg=path)


def assert_still_taken(parameters, recorded, name):
    """An argument that was required may have gained a default."""
    for (*now, default), (*then, old_default) in zip(parameters[: len(recorded)], recorded, strict=True):
        default = default and default.replace(", within=False", "")  # A default plan prints its new setting too.
        assert now == then and old_default in (None, default), name
