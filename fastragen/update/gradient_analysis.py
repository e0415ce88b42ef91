"""Gradient signal and noise: how the loss's terms pull on the weights, from low reward variance to high."""

from statistics import fmean

from fastragen.episode import Episode
from fastragen.update.learner import Learner
from fastragen.update.selection import reward_variances


def gradient_norms(learner: Learner, episodes: list[Episode]) -> dict[str, float]:
    """Return each term's gradient norm, for buckets of groups. Neither the weights nor the optimizer change."""
    whole = learner.prepare(episodes, with_kl_penalty=False)
    variances = reward_variances(episodes, learner.device, learner.config.train.kernels)
    ranked = sorted(variances, key=lambda group: variances[group])
    terms = {"task": "policy_loss", "entropy": "entropy"}
    if learner.reference is not None:
        terms["kl"] = "kl"
    metrics = {}
    for number, groups in enumerate(_buckets(ranked, learner.config.gradients.buckets), 1):
        batch = whole.take([index for index, episode in enumerate(episodes) if episode.group in groups])
        metrics[f"gradients/{number}/reward_variance"] = fmean(variances[group] for group in groups)
        for name, term in terms.items():
            learner.accumulate_gradients(batch, term)
            metrics[f"gradients/{number}/{name}"] = learner.optimizer.discard_gradients()
    return metrics


def _buckets(ranked: list[int], count: int) -> list[list[int]]:
    """Cut into buckets of one size, as a mean over more groups has a smaller norm. Spare groups fall between them."""
    size = len(ranked) // count
    if size == 0:  # failed episodes have left too few groups
        return []
    starts = [bucket * (len(ranked) - size) // max(count - 1, 1) for bucket in range(count)]
    return [ranked[start : start + size] for start in starts]
