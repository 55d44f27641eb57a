"""The record of one run, and the history of many."""
