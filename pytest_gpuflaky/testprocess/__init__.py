"""Runs in a supervised test process: it hands a test over, retries one, or takes the run up."""
