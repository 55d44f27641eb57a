"""Read a project's Python source without running it, for `lint` and `import`."""

# In TOML's and Python's ordinary strings, "tests\test_a.py" holds a tab. No node id does.
SWALLOWED_BACKSLASHES = str.maketrans(
    {"\t": r"\t", "\n": r"\n", "\r": r"\r", "\b": r"\b", "\f": r"\f", "\x1b": r"\e"}
)
