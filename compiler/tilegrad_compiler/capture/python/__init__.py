"""What a traced function does outside its tensors: the Python values that it reads and writes."""
