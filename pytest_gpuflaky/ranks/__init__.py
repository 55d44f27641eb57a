"""`gpuflaky run`: one supervisor outside a launcher, and the ranks that it restarts together."""
