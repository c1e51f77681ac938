"""Linear learners: a family, a design and a penalty. `_route.py` says how each sample is solved."""
