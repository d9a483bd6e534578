"""Reference models, which double as examples. Run one with `python -m models.<name>`."""
