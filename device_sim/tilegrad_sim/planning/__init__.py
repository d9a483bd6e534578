"""The search for a placement that fits and is fast."""
