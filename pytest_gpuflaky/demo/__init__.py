"""The demonstration: a small suite, run without the plugin and then with it."""
