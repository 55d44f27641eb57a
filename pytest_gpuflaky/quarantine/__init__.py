"""Which tests are in quarantine, why, and when they may leave it."""
