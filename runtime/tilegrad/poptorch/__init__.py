"""What exists because PopTorch has it. Users reach it through the top-level modules."""
