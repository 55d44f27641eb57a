"""`gpuflaky lint`: what the syntax tree shows with no GPU."""
