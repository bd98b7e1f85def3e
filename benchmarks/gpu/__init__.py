"""Times and checks the CUDA back end on one GPU."""
