"""Small libraries that know nothing of GPUs or pytest."""


class InputError(Exception):
    """Names the file, the place and the cure. pytest shows it as a usage error; a command exits 2."""
