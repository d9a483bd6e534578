"""A compiled function: its programs, their guards, and the cache on disk."""
