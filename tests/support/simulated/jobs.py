"""Run a command of fastragen's on the simulated device, in processes of its own."""

from tests.support.jobs import run
from tests.support.simulated.activity import Activity

# Triton's interpreter takes its time for each head and layer, and hardly any for a head's size.
FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
_ATTENTION_KERNELS = {"attention_kernel", "query_gradients_kernel", "key_gradients_kernel"}


def run_on_h100s(config, *arguments, **options):
    """Take the arguments of `jobs.run`. Return the output, and each rank's `Activity`.

    A run's trial pass is as long as a mini-batch could be, so a config should set `rollout.max_context`.
    """
    output = run(config, *arguments, module=["tests.support.simulated", "fastragen"], **options)
    return output, Activity.all_in(output)


def train_on_h100s(config, *arguments, ranks=1, **options):
    """Also check that training took every fast path that `auto` picks for an H100. Return the output."""
    output, activities = run_on_h100s(config, *arguments, ranks=ranks, **options)
    assert f"{ranks} × cuda, bfloat16, FSDP2, engine native with CUDA graphs" in output, output
    assert "kernels triton, attention triton" in output and "fused layers" in output, output
    assert len(activities) == ranks
    for activity in activities:
        assert_decoded_under_graphs(activity)
        assert {*_ATTENTION_KERNELS, "summarize_kernel", "kept_grads_kernel"} <= activity.kernels.keys()
        assert activity.operators["_chunk_cat"] + activity.operators["chunk_cat"], "FSDP reduced no gradient"
    return output


def assert_decoded_under_graphs(activity):
    """Each graph is replayed once to check it, so decoding must have made more replays than that."""
    assert activity.graphs["replays"] > activity.graphs["captures"] > 0
    assert activity.replayed["decode_attention_kernel"] >= activity.graphs["replays"]
