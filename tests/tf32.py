"""TF32 in Triton's interpreter."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np


@contextmanager
def truncating_products():
    """Yields a list that gets an entry for each product that asks for TF32."""
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    multiply, truncated = interpreter_builder.create_dot, []

    def create_dot(a, b, total, precision, *others):
        if precision.name == "TF32":
            truncated.append(a.data.shape)
            a, b = (TensorHandle((x.data.view(np.int32) & -(1 << 13)).view(np.float32), x.dtype) for x in (a, b))
        return multiply(a, b, total, precision, *others)

    with patch.object(interpreter_builder, "create_dot", create_dot):
        yield truncated
