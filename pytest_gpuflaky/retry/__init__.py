"""The retry policy: attempts in, the next step or a verdict out."""
