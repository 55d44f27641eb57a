"""Runs in the front and the supervisor, which never touch CUDA or import pytest."""
