"""What the process that jobs are forked from imports, so that no job has to."""

import gc
from importlib import import_module
from importlib.util import find_spec

_MODULES = ["fastragen.cli.program", "fastragen.trainer", "transformers.models.qwen2.modeling_qwen2", "peft", "pytest"]
_VLLM_MODULES = ["vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker", "vllm.model_executor.models.qwen2"]

gc.disable()  # imports make many objects and little garbage
if find_spec("vllm"):
    import_module("tests.support.vllm_on_cpu").install()
    _MODULES += _VLLM_MODULES
for name in _MODULES:
    import_module(name)
gc.freeze()  # so that no job's garbage collector goes through it all again
gc.enable()
