"""A short file for each family, which describes its layers and names its weights."""
