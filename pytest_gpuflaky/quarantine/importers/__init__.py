"""Read other tools' skip lists, and skips in source, as quarantine entries."""
