"""Tiny models stored as real ones are published: in bf16, with towers, ignored tensors and a processor's files."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, Mxfp4Config

from tests.support.families import COMPOSITE, EXPERTS, make_model
from tests.support.synthetic import TINY, save_model

_SIGLIP = {
    "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "patch_size": 4,
    "image_size": 16,
}  # fmt: skip
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TEXT = TINY | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_QWEN3_VISION = _QWEN_VISION | {"num_position_embeddings": 16, "patch_size": 4, "deepstack_visual_indexes": [0]}
MORE_COMPOSITES = {
    "gemma3": {"text_config": TINY, "vision_config": _SIGLIP, "mm_tokens_per_image": 4},
    "idefics3": {"text_config": TINY | {"model_type": "llama"}, "vision_config": _SIGLIP, "pad_token_id": 0},
    "qwen2_5_vl": {"text_config": _QWEN_TEXT, "vision_config": _QWEN_VISION | {"patch_size": 4}},
    "qwen3_vl": {"text_config": _QWEN_TEXT, "vision_config": _QWEN3_VISION},
    "qwen3_vl_moe": {
        "text_config": _QWEN_TEXT | EXPERTS | {"moe_intermediate_size": 24},
        "vision_config": _QWEN3_VISION,
    },
}
ALL_COMPOSITES = [*COMPOSITE, *MORE_COMPOSITES]
PROCESSOR = {"preprocessor_config.json": '{"size": 16}', "processor_config.json": '{"image_seq_len": 4}'}
TOKENS = torch.arange(3, 20)[None]
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def publish(folder, model_type, **changes):
    if model_type in MORE_COMPOSITES:
        torch.manual_seed(0)
        config = AutoConfig.for_model(model_type, **MORE_COMPOSITES[model_type], initializer_range=0.2)
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = make_model(model_type, **changes)
    with torch.no_grad():
        for tensor in model.state_dict().values():  # none is left at the value that it starts with
            if tensor.is_floating_point() and tensor.isfinite().all():
                tensor += 0.05 * torch.rand_like(tensor)
    save_model(folder, model.bfloat16())
    stored = tensors_of(folder)
    if model_type.startswith("qwen3_5"):
        stored["mtp.fc.weight"] = torch.randn(32, 64).bfloat16()
        stored["mtp.norm.weight"] = torch.randn(32)
    if model_type == "qwen3_vl_moe":
        stored |= {key: value.mT.contiguous() for key, value in stored.items() if ".experts." in key}
    store(folder, stored)
    if model_type in ALL_COMPOSITES:
        for name, text in PROCESSOR.items():
            Path(folder, name).write_text(text)
    return str(folder)


def publish_mxfp4(folder):
    """Store a gpt-oss whose experts are in MXFP4. Return the weights that it stands for, by the OCP's definition."""
    publish(folder, "gpt_oss", intermediate_size=64)
    plain = tensors_of(folder)
    stored = dict(plain)
    for key in [key for key in plain if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(key).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-6, -3, codes.shape[:-1])
        stored[f"{key}_blocks"] = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        stored[f"{key}_scales"] = (exponents + 127).to(torch.uint8)
        plain[key] = (_E2M1[codes] * 2.0 ** exponents[..., None]).flatten(2).mT
    store(folder, stored)
    configure(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return plain


def publish_fp8(folder, block=(8, 16)):
    """Store a Qwen3 MoE whose projections are in FP8, with a factor for each block. Return what it stands for."""
    publish(folder, "qwen3_moe")
    plain = tensors_of(folder)
    stored = dict(plain)
    for key in [key for key in plain if key.endswith("_proj.weight")]:
        height, width = plain[key].shape
        stored[key] = (50 * torch.randn(height, width)).to(torch.float8_e4m3fn)
        scales = torch.rand(len(range(0, height, block[0])), len(range(0, width, block[1]))) / 200
        stored[f"{key}_scale_inv"] = scales
        plain[key] = stored[key].float() * torch.kron(scales, torch.ones(block))[:height, :width]
    store(folder, stored)
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    configure(folder, quantization_config=settings)
    return plain


def tensors_of(folder):
    return {key: t.clone() for path in Path(folder).glob("*.safetensors") for key, t in load_file(path).items()}


def store(folder, tensors):
    save_file(tensors, Path(folder, "model.safetensors"), metadata={"format": "pt"})


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def configure(folder, **changes):
    Path(folder, "config.json").write_text(json.dumps(config_of(folder) | changes))


def from_pretrained(folder):
    """Load with transformers alone, in fp32."""
    kind = AutoModelForImageTextToText if config_of(folder)["model_type"] in ALL_COMPOSITES else AutoModelForCausalLM
    # Unless told to dequantize MXFP4, transformers 5.27 fetches kernels for it from the Hub.
    is_mxfp4 = config_of(folder).get("quantization_config", {}).get("quant_method") == "mxfp4"
    options = {"quantization_config": Mxfp4Config(dequantize=True)} if is_mxfp4 else {}
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
    assert not any(report.values())
    return model.float()  # it dequantizes MXFP4 to bf16


def everything_in(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def is_text(key):
    """Whether a tensor of one of these models belongs to its language model."""
    return not any(part in key for part in ("visual", "vision", "projector", "connector", "mtp."))


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
