"""The supervisor, and how it starts, watches and ends test processes. Nothing here imports pytest."""
