"""Optimal transport between sample sets, by maximizing the Kantorovich dual."""
