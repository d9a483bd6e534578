"""From the graph of a step to a bulk-synchronous program of tasks on tiles."""
