"""A fast trainer for multi-turn LLM agents, after RAGEN-2 (Wang et al. 2026, arXiv 2604.06268)."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastragen import terminal

if TYPE_CHECKING:
    from fastragen.algo.filter import snr_filter
    from fastragen.api import Run, evaluate, sft, train
    from fastragen.collapse.metrics import collapse_metrics
    from fastragen.envs.task.check import check_env
    from fastragen.integrations.monitor import CollapseMonitor
    from fastragen.integrations.sharing import shared_logprobs
    from fastragen.model.scoring import cross_score

__version__ = "0.1.0"
__all__ = [
    "CollapseMonitor",
    "Run",
    "check_env",
    "collapse_metrics",
    "cross_score",
    "evaluate",
    "sft",
    "shared_logprobs",
    "snr_filter",
    "train",
]

# Imported on first use, so that the command line can check a config without importing torch.
_HOMES = {
    "CollapseMonitor": "integrations.monitor",
    "Run": "api",
    "check_env": "envs.task.check",
    "collapse_metrics": "collapse.metrics",
    "cross_score": "model.scoring",
    "evaluate": "api",
    "sft": "api",
    "shared_logprobs": "integrations.sharing",
    "snr_filter": "algo.filter",
    "train": "api",
}

terminal.keep_notices_printable()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fastragen' has no attribute {name!r}")
    return getattr(import_module(f"fastragen.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
