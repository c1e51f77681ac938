"""What every method that refits a learner shares: the problem, its fits, their scores, and intervals."""
