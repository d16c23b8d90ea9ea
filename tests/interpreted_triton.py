"""Runs Triton kernels on the CPU, in Triton's interpreter."""

import os
from functools import cache


def interpret():
    """Call before Triton is first imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    # The interpreter patches all of `triton.language` anew at each call of one jitted function from another, which
    # takes most of its time. The patches stay in place, so once per function is enough.
    patch_and_call, seen = InterpretedFunction.__call__, set()

    def call(function, *args, **kwargs):
        if function in seen:
            return function.rewrite()(*args, **kwargs)
        seen.add(function)
        return patch_and_call(function, *args, **kwargs)

    InterpretedFunction.__call__ = call
    InterpretedFunction.rewrite = cache(InterpretedFunction.rewrite)
    # It builds a table of all dtypes at each look-up.
    look_up, known = interpreter._get_np_dtype, {}
    interpreter._get_np_dtype = lambda kind: (
        known.get(kind.scalar.name) or known.setdefault(kind.scalar.name, look_up(kind))
    )
    # Its overflow checks only feed assertions that it does not run.
    object.__setattr__(interpreter_builder.options, "sanitize_overflow", False)

    # A scalar comparison is labelled with its operands' type, and from Triton 3.9 on, loads refuse such a mask.
    splat = interpreter_builder.create_splat

    def splat_keeping_booleans(kind, scalar):
        vector = splat(kind, scalar)
        if scalar.data.dtype == bool:
            vector.data = vector.data.astype(bool)
        return vector

    interpreter_builder.create_splat = splat_keeping_booleans

    # Triton 3.6 takes a loop's bound with `int(array)`, which NumPy 2.4 refuses.
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda x: int(x.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index
