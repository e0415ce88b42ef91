"""fla-core's real kernels, in Triton's interpreter."""

import sys

import pytest
import torch
from triton.runtime.autotuner import Autotuner

from fastragen.errors import RunError
from fastragen.model.hf.layer_sizes import RecurrenceSizes
from fastragen.model.hf.probe import decoder_for
from fastragen.model.scoring import Scorer
from fastragen.startup import selfcheck
from fastragen_kernels.tree.forest import Target
from fastragen_kernels.tree.recurrence import scans, tree
from tests.support.families import make_model
from tests.support.helpers import assert_near, assert_same_gradients, require, take_gradients

pytestmark = pytest.mark.fla
CPU = torch.device("cpu")


class LoopIndex(int):
    """In a compiled kernel a loop's index is a tensor, which can be cast."""

    def to(self, _):
        return int(self)


@pytest.fixture(autouse=True)
def interpreted_fla(monkeypatch):
    require("fla", "test-triton")
    import fla.ops.gated_delta_rule
    import fla.ops.simple_gla  # noqa: F401

    monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [0.0] * 3)
    for name in ("chunk_delta_h", "chunk_h", "chunk_o"):
        module = sys.modules[f"fla.ops.common.{name}"]
        monkeypatch.setattr(module, "range", lambda *bounds: map(LoopIndex, range(*bounds)), raising=False)


@pytest.mark.parametrize("is_delta_rule", [True, False])
def test_the_start_up_check_passes_it_and_stops_one_that_drops_its_states(is_delta_rule, monkeypatch):
    layer = RecurrenceSizes(0, 0, heads=1, key_size=16, value_size=32, is_delta_rule=is_delta_rule)
    selfcheck.check_fla(CPU, torch.float32, layer, (70, 3))
    forgetful = lambda steps, states, lengths: scans.scan_with_fla(steps, 0 * states, lengths)  # noqa: E731
    monkeypatch.setattr(selfcheck, "scan_with_fla", forgetful)
    with pytest.raises(RunError, match="Uninstall fla-core"):
        selfcheck.check_fla(CPU, torch.float32, layer, (3,))


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "nemotron_h"])
def test_a_forest_in_pieces_gives_what_the_pytorch_path_gives(model_type, monkeypatch):
    model = make_model(model_type)
    scorer = Scorer(decoder_for(model), token_budget=12)
    assert scorer.decoder.shares_prefixes  # the probe does not trip over the installed kernels
    targets = [Target([*range(10, 20), *[own] * own], range(8, 10 + own)) for own in (2, 4, 5)]

    def update():
        values = []
        for _, (logprobs, _) in scorer.sweep(targets, lambda inputs: inputs.logprobs_and_entropy()):
            logprobs.sum().backward()
            values.append(logprobs.detach())
        return torch.cat(values), take_gradients(model)

    expected, expected_gradients = update()
    monkeypatch.setattr(tree, "choose_scan", lambda *_: scans.scan_with_fla)
    actual, gradients = update()
    assert not torch.equal(actual, expected)
    assert_near(actual, expected, 1e-5)
    assert_same_gradients(gradients, expected_gradients, 1e-4)
