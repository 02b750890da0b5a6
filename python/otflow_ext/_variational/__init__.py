"""`fit_log_density`, which fits a flow to an unnormalized log-density."""
