"""The machine: its CUDA contexts, its cards' health and the environment of a run."""
