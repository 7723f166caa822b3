"""Plain data and errors: the case, outcomes, results and options. No torch."""
