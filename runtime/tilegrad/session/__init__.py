"""Keeps compiled programs in step with a model that the host can edit."""
