"""Collapse metrics, SNR filtering and prefix sharing for TRL's `GRPOTrainer`."""

from fastragen.integrations.trl.method import CollapseCallback, add_snr_filter
from fastragen.integrations.trl.sharing import share_prefixes

__all__ = ["CollapseCallback", "add_snr_filter", "share_prefixes"]
