"""Runs first in each pytest that has the plugin switched on, and chooses that process's role."""
