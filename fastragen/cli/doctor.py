"""`fastragen doctor`: what is installed, which paths a run would take, and whether the kernels are right here."""

import argparse
import platform
from importlib.metadata import PackageNotFoundError, version

from fastragen import __version__
from fastragen.errors import RunError, UserError

_PACKAGES = {
    "torch": "", "transformers": "", "triton": "kernels on a GPU", "vllm": "fast rollouts on a GPU",
    "peft": "LoRA", "datasets": "Parquet and Hub data", "math-verify": "math",
    "bm25s": "search and webshop", "rapidfuzz": "webshop", "reasoning-gym": "reasoning_gym", "plotly": "report",
    "tensorboard": "log.tensorboard", "wandb": "log.wandb", "aiohttp": "agent", "websockets": "openenv",
    "pillow": "images", "fla-core": "recurrent layers on a GPU", "flash-attn-4": "long prompts on a GPU",
}  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command takes none."""


def run(arguments: argparse.Namespace) -> int:
    """Print the findings, and return the exit status. Only a failed self-check makes that 1."""
    import torch

    from fastragen.envs.code.sandbox import Sandbox
    from fastragen.startup.preflight import choose_dtype, choose_engine
    from fastragen.startup.selfcheck import check_attention, check_kernels
    from fastragen_kernels.devices import uses_triton

    _say("fastragen", f"{__version__}, on Python {platform.python_version()}, {platform.system()} {platform.machine()}")
    for package, purpose in _PACKAGES.items():
        try:
            _say(package, version(package))
        except PackageNotFoundError:
            _say(package, f"not installed; for {purpose}")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = choose_dtype("auto", device)
    backend = "triton" if uses_triton("auto", device) else "torch"
    gpus = f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}" if device.type == "cuda" else "cpu"
    _say("device", f"{gpus}, {str(dtype).removeprefix('torch.')}")
    try:
        Sandbox("bubblewrap", 5, 256).verify()
        _say("code sandbox", "bubblewrap works")
    except UserError as error:
        _say("code sandbox", str(error).splitlines()[0])
    try:
        _say("engine", choose_engine("auto", device))
        if backend == "triton":
            check_attention(device, dtype, 64, None)
        _say("attention", backend)
        check_kernels(device, dtype, 896, None, backend)
    except (RunError, UserError) as error:
        _say("FAILED", str(error))
        return 1
    _say("kernels", f"{backend}, and they agree with float64")
    return 0


def _say(subject: str, finding: str) -> None:
    print(f"{subject:<15}{finding}", flush=True)
