"""Every private name of pytest and of other plugins that this package uses."""
