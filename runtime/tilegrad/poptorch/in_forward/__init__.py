"""What users call inside `forward`, besides their library."""
