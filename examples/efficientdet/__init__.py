"""Train and evaluate EfficientDet-D0, with and without WMF, on COCO-format data: `python -m examples.efficientdet`."""


class InputError(ValueError):
    """A fault in the user's files or options. The command shows its message without a traceback."""
