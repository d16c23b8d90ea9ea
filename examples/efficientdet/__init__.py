"""Train and evaluate EfficientDet-D0, with and without WMF, on COCO-format data: `python -m examples.efficientdet`."""

from unittest.mock import patch

# effdet 0.4.1 scripts a few functions as it is imported, and torch 2.16 has no TorchScript. They run as they are.
with patch("torch.jit.script", lambda function: function, create=True):
    import effdet  # noqa: F401


class InputError(ValueError):
    """A fault in the user's files or options. The command shows its message without a traceback."""
