"""The table in docs/reference/models.md, from the probe and from the lists that the tests run over.

`python -m tests.support.model_table` prints it.
"""

from fastragen.model.hf.probe import abilities_of
from tests.support.families import COMPOSITE, TEXT, UNSHARED, WHOLE_LOOP, make_model
from tests.support.vllm_families import FAMILIES as IN_VLLM
from tests.support.vllm_families import PLAIN

USUAL = "qwen2"  # the tiny model of all the tests that name no family
HEADER = "Type", "Shares prefixes", "Fused layers", "CUDA graphs", "Two ranks, LoRA, PPO", "vLLM"


def model_table():
    rows = {}
    for family in sorted({*TEXT, *COMPOSITE, *UNSHARED}):
        abilities = abilities_of(make_model(family))
        gets = abilities.obstacle is None, abilities.can_fuse, abilities.can_capture
        cells = ["yes" if is_so else "no" for is_so in gets]
        if abilities.can_capture and abilities.groups_matmuls:
            cells[-1] = "[on some GPUs](#mixtures-of-experts)"
        cells.append("run" if family in (*WHOLE_LOOP, USUAL) else "not run")
        cells.append("run" if family in (*IN_VLLM, *PLAIN.values()) else "not run")
        rows.setdefault(tuple(cells), []).append(f"`{family}`")
    lines = [HEADER, ["---"] * len(HEADER), *([", ".join(types), *cells] for cells, types in rows.items())]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


if __name__ == "__main__":
    print(model_table(), end="")
