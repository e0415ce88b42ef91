"""Mend Triton's interpreter, so that it behaves as a GPU does, and is quicker. Run a module under it with `-m`."""

import runpy
import sys
from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


def mend():
    builder, patch_tensor = interpreter.InterpreterBuilder, interpreter._patch_lang_tensor
    original_cast = builder.cast_impl

    def cast(self, source, target):
        """Its own casts to bf16 truncate."""
        kinds = source.dtype.scalar, target.scalar
        if kinds == (tl.float32, tl.bfloat16):
            rounded = torch.from_numpy(np.array(source.data)).bfloat16()
            return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
        if kinds == (tl.bfloat16, tl.float32):
            return interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        return original_cast(self, source, target)

    def patch(tensor, scope):
        """Triton 3.6 with NumPy 2.4 cannot take a loop bound from a tensor."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.squeeze()))

    builder.cast_impl, interpreter._patch_lang_tensor = cast, patch
    builder.create_fp_trunc = builder.create_fp_ext = cast
    _skip_idle_work()
    _remember_types()


def _skip_idle_work():
    """Half of the interpreter's time goes on two things that change no result."""
    # It repeats integer arithmetic in 64 bits, for an assertion that it only makes in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It patches the language again at each call of a function, though the patches last for the whole launch.
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes = {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    def launch_afresh(*arguments, **options):
        scopes.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh


def _remember_types():
    """Most of the remaining time goes on describing the same few types again, for every operation."""
    make_block, make_tensor, find_numpy_dtype = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    blocks, tensors, numpy_dtypes = {}, {}, {}

    def block(self, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in getattr(shape, "values", shape)]
        if key not in blocks:
            make_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle, type=type)

    def numpy_dtype(dtype):
        if dtype.name not in numpy_dtypes:
            numpy_dtypes[dtype.name] = find_numpy_dtype(dtype)
        return numpy_dtypes[dtype.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block, tensor, numpy_dtype


if __name__ == "__main__":
    mend()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
