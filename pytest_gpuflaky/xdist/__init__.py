"""Runs in pytest-xdist's controller, and in the relay that keeps a worker's channel through restarts."""
