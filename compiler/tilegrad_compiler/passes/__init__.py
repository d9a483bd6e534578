"""Passes: plain functions that edit a graph in place. `pipeline` lists them in order."""
