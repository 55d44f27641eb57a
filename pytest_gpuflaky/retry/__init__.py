"""Attempts in, next step or verdict out. Pure."""
