"""What a person sees of a run: reports, progress, plots and loggers."""
