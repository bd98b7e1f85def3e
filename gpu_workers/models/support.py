"""How a family says that a config is beyond it."""


class NoKernels(Exception):
    """The model has to run on the Transformers fallback."""

    def __init__(self, feature: str) -> None:
        super().__init__(f"Tokenline has no kernels of its own for {feature}.")
