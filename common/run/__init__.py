"""Options, the plan, the run folder, reports and signals."""
