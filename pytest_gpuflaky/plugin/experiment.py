"""The name under which `gpuflaky diagnose` loads its plugin, also in the commands that it prints."""

pytest_plugins = ["pytest_gpuflaky.diagnose.experiment"]
