"""Tiny random vision-language models, tasks that show images, and transformers' own pass over a conversation."""

import io
import json
import random
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageTextToText, AutoTokenizer

from tests.support.families import DELTA_NET, DELTA_NET_EXPERTS, EXPERTS
from tests.support.synthetic import TINY, byte_tokenizer

QWEN_MARKUP = "<|vision_start|><|image_pad|><|vision_end|>"
_QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_SMOL_TOKENS = ["<fake_token_around_image>", "<global-img>", "<image>", "<end_of_utterance>"]
_QWEN3_VISION = {
    "depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32,
    "num_position_embeddings": 16, "patch_size": 4, "deepstack_visual_indexes": [0, 1],
}  # fmt: skip
_QWEN25_VISION = {
    "depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32, "patch_size": 4,
    "window_size": 16, "fullatt_block_indexes": [1],
}  # fmt: skip
_SMOL_VISION = {
    "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "image_size": 16,
    "patch_size": 4,
}  # fmt: skip


def _rope(**more):
    """Heads of 32, which vLLM's CPU back end needs, with a low base so that every section's angles matter."""
    parameters = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]} | more
    return {"head_dim": 32, "rope_parameters": parameters}


_QWEN35_ROPE = _rope(mrope_interleaved=True, mrope_section=[3, 3, 2], partial_rotary_factor=0.5)
_QWEN25_TEXT = _rope() | {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
_QWEN35_VISION = {name: size for name, size in _QWEN3_VISION.items() if "deepstack" not in name}
VISION_FAMILIES = {
    "qwen2_5_vl": (_QWEN25_TEXT, _QWEN25_VISION | {"out_hidden_size": 64}),
    "qwen3_vl": (_rope(mrope_interleaved=True) | {"num_hidden_layers": 3}, _QWEN3_VISION),
    "qwen3_vl_moe": (_rope(mrope_interleaved=True) | EXPERTS | {"norm_topk_prob": True}, _QWEN3_VISION),
    "qwen3_5": (DELTA_NET | _QWEN35_ROPE, _QWEN35_VISION),
    "qwen3_5_moe": (DELTA_NET_EXPERTS | _QWEN35_ROPE, _QWEN35_VISION),
    "idefics3": ({"model_type": "llama", "head_dim": 32}, _SMOL_VISION),
}


def template_with(markup):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ '" + markup + "' if p.type == 'image' else p.text }}{% endfor %}{% endif %}"
        "<|im_end|>{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
    )


def save_vision_model(folder, family, seed=0, **changes):
    """Its placeholders lie within the vocabulary, so it samples them now and then. `changes` are to its text config."""
    folder = Path(folder)
    text, vision = VISION_FAMILIES[family]
    is_qwen = family.startswith("qwen")
    tokenizer = byte_tokenizer(template_with(QWEN_MARKUP if is_qwen else "<image>"))
    tokenizer.add_special_tokens({"additional_special_tokens": _QWEN_TOKENS if is_qwen else _SMOL_TOKENS})
    if is_qwen:
        names = "vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"
        own = dict(zip(names, tokenizer.convert_tokens_to_ids(_QWEN_TOKENS), strict=True))
        size = {"shortest_edge": 64, "longest_edge": 4096}
        processor = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "size": size}
    else:
        own = {"image_token_id": tokenizer.convert_tokens_to_ids("<image>"), "scale_factor": 2, "pad_token_id": 0}
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        processor = {"image_processor_type": "Idefics3ImageProcessor", **sizes}
    torch.manual_seed(seed)
    parts = {"text_config": TINY | text | changes, "vision_config": vision | {"initializer_range": 0.2}}
    config = AutoConfig.for_model(family, **parts, **own, initializer_range=0.2, tie_word_embeddings=False)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.uniform_(-4, -1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    if not is_qwen:
        (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 4}))
    return str(folder)


def vision_folder(tmp_path_factory, family):
    """Saved once for all the tests."""
    folder = tmp_path_factory.getbasetemp() / f"seeing-{family}"
    return str(folder) if folder.exists() else save_vision_model(folder, family)


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def noise(seed, width=None, height=None):
    rng = random.Random(seed)
    size = height or rng.choice([16, 24, 40]), width or rng.choice([16, 32, 48]), 3
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, size, np.uint8))


class Gallery:
    """Each turn shows images of other sizes. The text is the same for every seed, and rewards are a hash."""

    max_actions = 1

    def __init__(self, seeds=2**32):
        self.seeds = seeds

    def reset(self, *, seed, options):
        self.seed = seed = seed % self.seeds
        self.turn = 0
        return ["First ", noise(seed, 32, 16), " and ", noise(seed + 1000, 16, 40)], {"instruction": "Say something."}

    def step(self, action):
        self.turn += 1
        code = zlib.crc32(f"{self.seed}{action}".encode())
        return noise(self.seed + self.turn * 2000 + code % 2), code % 100 / 100, False, False, {}


class Reference:
    """transformers' own model and processor."""

    def __init__(self, folder, **options):
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        whole = transformers.PROCESSOR_MAPPING[type(self.model.config)]
        # The part for video needs torchvision.
        without_video = type("Processor", (whole,), {"check_argument_for_proper_class": lambda *_: None})
        images = AutoImageProcessor.from_pretrained(folder, **options)
        settings = whole.get_processor_dict(folder)[0]
        own = {"image_seq_len": settings["image_seq_len"]} if "image_seq_len" in settings else {"video_processor": None}
        self.processor = without_video(image_processor=images, tokenizer=self.tokenizer, **own)

    def inputs(self, text, images):
        return self.processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")

    def logprobs(self, ids, images, scored):
        """`ids` have their placeholders expanded already, and none that was sampled."""
        placeholder = self.tokenizer.convert_ids_to_tokens(self.model.config.image_token_id)
        inputs = dict(self.inputs(placeholder * len(images), images))
        del inputs["attention_mask"]
        inputs["input_ids"] = ids = torch.tensor([ids])
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = (ids == self.model.config.image_token_id).int()
        scored = torch.tensor(list(scored))
        logits = self.model(**inputs, use_cache=False).logits[0, scored - 1]
        return logits.log_softmax(1).gather(1, ids[0, scored, None])[:, 0]
