"""Gradient signal and noise: how the loss's terms pull on the weights, from low reward variance to high."""

from statistics import fmean

from fastragen.algo.selection import reward_variances
from fastragen.episode import Episode
from fastragen.update.learner import Learner


def gradient_norms(learner: Learner, episodes: list[Episode]) -> dict[str, float]:
    """Three passes over the batch, which change neither the weights nor the optimizer."""
    config, whole = learner.config, learner.prepare(episodes, with_kl_penalty=False)
    variances = reward_variances(episodes, learner.device, config.train.kernels)
    ranked, buckets = sorted(variances, key=variances.__getitem__), config.gradients.buckets
    terms = {"task": "policy_loss", "entropy": "entropy"} | ({} if learner.reference is None else {"kl": "kl"})
    # A mean over more groups has a smaller norm, so buckets are of one size, and spare groups fall between them.
    size, metrics = len(ranked) // buckets, {}
    for bucket in range(buckets if size else 0):  # failed episodes may have left too few groups
        groups = ranked[bucket * (len(ranked) - size) // max(buckets - 1, 1) :][:size]
        batch = whole.take([index for index, episode in enumerate(episodes) if episode.group in groups])
        metrics[f"gradients/{bucket + 1}/reward_variance"] = fmean(variances[group] for group in groups)
        for name, term in terms.items():
            learner.accumulate_gradients(batch, term)
            metrics[f"gradients/{bucket + 1}/{name}"] = learner.optimizer.discard_gradients()
    return metrics
