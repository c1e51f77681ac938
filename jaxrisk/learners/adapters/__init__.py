"""Users' own code, and scikit-learn's estimators, as learners."""
