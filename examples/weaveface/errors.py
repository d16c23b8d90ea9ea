"""The errors that the command prints as one plain message."""


class InputError(ValueError):
    """A file or setting that cannot be used. The message names the cause."""


class ExportError(RuntimeError):
    """The network could not be turned into an ONNX model that computes the same."""
