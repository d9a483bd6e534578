"""What one operator costs on one IPU, in cycles and bytes."""
