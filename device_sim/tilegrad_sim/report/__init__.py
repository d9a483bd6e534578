"""What the simulator found, as numbers, text, a page and a trace."""
