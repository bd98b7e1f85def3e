"""How replies were parsed under `Job.text_rules` 1. Frozen: a stored request must go on as it began."""
