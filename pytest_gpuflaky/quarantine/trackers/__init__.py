"""`gpuflaky sync`: compare the registry with GitHub or GitLab. Nothing else uses the network."""
