"""What rules are written with: values, their types, and the `op` namespace."""
