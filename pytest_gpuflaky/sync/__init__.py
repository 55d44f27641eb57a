"""`gpuflaky sync`: compare the registry with GitHub or GitLab, and file the issues that are missing."""
