"""The layers that models are made of, written against a back end's few operations."""
