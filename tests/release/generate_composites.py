"""Write a release's runs of composite models into COMMIT/composite. Run it as generate.py is, with that release's code.

ba9744c built Qwen3.5 as its language model alone, and Gemma with towers that it took for trainable.
"""

import os
import sys
from pathlib import Path

import synthetic
import torch
import yaml
from generate import CONFIG, RUNS, TASK, output_of
from transformers import AutoConfig, AutoModelForImageTextToText

TEXT = synthetic.TINY | {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
VISION = {"hidden_size": 4, "intermediate_size": 4, "patch_size": 2}
MODELS = {
    "qwen3_5": {
        "text_config": TEXT | {
            "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1,
            "linear_num_value_heads": 1, "linear_key_head_dim": 4, "linear_value_head_dim": 4,
        },
        "vision_config": VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 8, "num_position_embeddings": 4},
    },
    "gemma3": {
        "text_config": TEXT,
        "vision_config": VISION | {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 4},
        "mm_tokens_per_image": 4,
    },
}  # fmt: skip

if __name__ == "__main__":
    for model_type, settings in MODELS.items():
        folder = Path(sys.argv[1], "composite", model_type).absolute()
        folder.mkdir(parents=True)
        previous = Path.cwd()
        os.chdir(folder)
        torch.manual_seed(0)
        config = AutoConfig.for_model(model_type, **settings, initializer_range=0.2)
        synthetic.save_model("model", AutoModelForImageTextToText.from_config(config).bfloat16())
        Path("lottery.py").write_text(TASK)
        quiet = {"eval": {"every": 0}, "collapse": {"every": 0}, "rollout": CONFIG["rollout"] | {"save_every": 0}}
        Path("config.yaml").write_text(yaml.safe_dump(CONFIG | quiet))
        for run, overrides in RUNS.items():
            output_of("train", "config.yaml", f"output_dir={run}", *overrides)
        for name in ("adapter_config.json", "README.md"):  # as in generate.py
            path = Path("ppo_lora/model", name)
            path.write_text(path.read_text().replace(str(Path("model").resolve()), "model"))
        os.chdir(previous)
