"""Find why a test fails, by experiment.

`investigation` decides what to run and `verdicts` what it means. Both are pure: they reach real processes
only through the function that they are given, which in the product is `runner.ExperimentRunner.run`.
"""
