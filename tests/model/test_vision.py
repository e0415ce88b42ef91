"""Images against transformers' own processor and forward pass, on the whole conversation."""

import gc
import pickle
from functools import partial

import numpy as np
import pytest
import torch

from fastragen.config.schema import RolloutConfig, VisionConfig
from fastragen.data.images import patches
from fastragen.data.images.patches import images_in, plain_ids
from fastragen.data.messages import illustrated
from fastragen.engines.native.engine import NativeEngine
from fastragen.errors import UserError
from fastragen.model.hf.anatomy import unfreeze_towers
from fastragen.model.hf.probe import decoder_for
from fastragen.model.io.loading import inspect_model, load_model
from fastragen.model.scoring import Scorer
from fastragen.rollout.formats.choice import Formats
from fastragen.rollout.formats.protocol import Brief
from fastragen.vision import inputs as positions
from fastragen.vision.encoder import ImageEncoder
from fastragen.vision.processor import SEEING, ImageProcessor
from fastragen_kernels.tree.forest import Target, forest_of
from tests.support.generation import generate, request
from tests.support.helpers import assert_near, assert_same_gradients, take_gradients
from tests.support.tiers import exhaustive_case, slow_case, tiered
from tests.support.vision import VISION_FAMILIES, Reference, noise, vision_folder

CPU = torch.device("cpu")
MAIN = ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "idefics3"]
WIDE, TALL, SQUARE, OTHER_WIDE = noise(1, 48, 16), noise(2, 16, 40), noise(3, 24, 24), noise(4, 48, 16)


class Seeing:
    """fastragen's side."""

    def __init__(self, folder, is_trained=False, capacity=1 << 30, **options):
        config, self.tokenizer = inspect_model(folder)
        self.processor = ImageProcessor(folder, config, self.tokenizer, VisionConfig(processor=options))
        self.chat = Formats(self.tokenizer, RolloutConfig(), self.processor).chat
        self.model = load_model(folder)
        if is_trained:
            unfreeze_towers(self.model)
        self.encoder = ImageEncoder(lambda: self.model, self.processor, CPU, capacity, is_trained)

    def scorer(self, budget):
        return Scorer(decoder_for(self.model), budget, encoder=self.encoder)

    def prompt(self, *parts):
        return self.chat.first_prompt(Brief("Look."), illustrated(parts, "an image"))

    def conversation(self, *turns):
        """Each turn is what the user shows, and the reply."""
        tokens = []
        scored = []
        for parts, reply in turns:
            shown = illustrated(parts, "an image") or "".join(parts)
            tokens += self.chat.next_prompt(tokens[-1], shown) if tokens else self.prompt(*parts)
            said = self.chat.ended(self.tokenizer.encode(reply))
            scored += range(len(tokens), len(tokens) + len(said))
            tokens += said
        return Target(tokens, scored)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return partial(vision_folder, tmp_path_factory)


def whole_conversation(reference, turns):
    """Return the ids that the template and the processor give, and the images."""
    messages = [{"role": "system", "content": "Look."}]
    for parts, reply in turns:
        content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
        messages += [{"role": "user", "content": content}, {"role": "assistant", "content": reply}]
    images = [part for parts, _ in turns for part in parts if not isinstance(part, str)]
    text = reference.tokenizer.apply_chat_template(messages, tokenize=False).removesuffix("\n")
    return reference.inputs(text, images)["input_ids"][0].tolist(), images


OPENING = ["First ", WIDE, " and ", TALL], "up"
CONVERSATIONS = [
    [OPENING, ([SQUARE], "the goal"), (["No image."], "left"), ([WIDE, WIDE, "again"], "down")],
    [OPENING, ([TALL], "the goal"), ([SQUARE], "right")],
    [OPENING, ([SQUARE], "to the goal")],
    [(["First ", OTHER_WIDE, " and ", TALL], "up"), ([SQUARE], "the goal")],
]


def test_every_type_that_sees_is_tested():
    assert set(SEEING) == set(VISION_FAMILIES)


@pytest.mark.parametrize("is_trained", [False, True], ids=["frozen", "trained"])
@pytest.mark.parametrize("family", tiered(VISION_FAMILIES, quick=["qwen3_vl", "idefics3"], slow=VISION_FAMILIES))
def test_tokens_values_and_gradients_are_transformers_own(folder_of, family, is_trained):
    ours = Seeing(folder_of(family), is_trained)
    reference = Reference(folder_of(family))
    for name, parameter in reference.model.named_parameters():
        parameter.requires_grad_(ours.model.get_parameter(name).requires_grad)
    targets = [ours.conversation(*turns) for turns in CONVERSATIONS]
    expected = []
    for target, turns in zip(targets, CONVERSATIONS, strict=True):
        ids, images = whole_conversation(reference, turns)
        assert plain_ids(target.tokens) == ids
        expected.append(reference.logprobs(ids, images, target.scored))
    expected = torch.cat(expected)
    upstream = torch.randn_like(expected)
    expected.backward(upstream)
    gradients = take_gradients(reference.model)
    assert any("vis" in name for name in gradients) == is_trained
    for budget in (23, 4096):  # the first cuts within images
        scorer = ours.scorer(budget)
        for slots, (logprobs, _) in scorer.sweep(targets, lambda inputs: inputs.logprobs_and_entropy()):
            logprobs.backward(upstream[slots])
        assert_near(scorer.logprobs(targets), expected, 1e-5)
        assert_same_gradients(take_gradients(ours.model), gradients, 1e-4)
    assert ours.encoder.take_count() == 4


def test_the_comparison_would_catch_positions_that_ignore_an_images_size(folder_of, monkeypatch):
    ours = Seeing(folder_of("qwen3_vl"))
    targets = [ours.conversation(*CONVERSATIONS[0])]
    right = ours.scorer(4096).logprobs(targets)
    monkeypatch.setattr(positions, "added_lags", np.zeros_like)
    assert (ours.scorer(4096).logprobs(targets) - right).abs().max() > 0.05


def test_prompts_share_up_to_the_first_image_whose_pixels_differ(folder_of):
    ours = Seeing(folder_of("qwen3_vl"))
    touched = WIDE.copy()
    touched.putpixel((47, 15), (0, 0, 0))
    first, copied, other = (ours.conversation(([TALL, image], "up")) for image in (WIDE, WIDE.copy(), touched))
    assert plain_ids(first.tokens) == plain_ids(other.tokens)
    length = len(first.tokens) - 1
    assert len(forest_of([first, copied])) == length
    assert len(forest_of([first, other])) == 2 * length - images_in(first.tokens)[1][0]


@pytest.mark.parametrize("family", MAIN)
def test_mi_scores_each_reasoning_under_the_other_prompts_images(folder_of, family):
    ours = Seeing(folder_of(family))
    reference = Reference(folder_of(family))
    images = [WIDE, OTHER_WIDE, TALL]
    prompts = [ours.prompt(image, "What?") for image in images]
    reasonings = [[40, 41, 42], [40, 50]]
    scores = ours.scorer(30).cross_score(list(map(np.array, prompts)), list(map(np.array, reasonings)))
    with torch.no_grad():
        expected = [
            [
                reference.logprobs(plain_ids(x) + z, [image], range(len(x), len(x) + len(z))).sum()
                for x, image in zip(prompts, images, strict=True)
            ]
            for z in reasonings
        ]
    assert_near(scores, torch.tensor(expected), 1e-5)
    assert (scores[:, 0] - scores[:, 1]).abs().min() > 1e-3


@pytest.mark.parametrize(
    ("family", "backend"),
    [*((family, "torch") for family in MAIN), slow_case("qwen3_vl", "triton"), exhaustive_case("qwen3_5", "triton")],
)
def test_the_native_engine_samples_from_the_models_distribution(folder_of, family, backend):
    ours = Seeing(folder_of(family))
    reference = Reference(folder_of(family))
    engine = NativeEngine(
        decoder_for(ours.model), 23 if backend == "torch" else 200, backend=backend, encoder=ours.encoder
    )
    shown = [[WIDE], [OTHER_WIDE], [WIDE, TALL]]
    prompts = [ours.prompt(*images) for images in shown]
    with engine.awake():
        for turn in range(2):
            requests = [request(prompt, seed, 3, temperature=1) for seed, prompt in enumerate(prompts)]
            for prompt, images, reply in zip(prompts, shown, generate(engine, requests), strict=True):
                scored = range(len(prompt), len(prompt) + len(reply.tokens))
                expected = reference.logprobs(plain_ids(prompt) + reply.tokens, images, scored)
                assert_near(torch.tensor(reply.logprobs), expected, 1e-4)
                if not turn:
                    prompt += reply.tokens + ours.chat.next_prompt(reply.tokens[-1], illustrated(SQUARE, ""))
                    images.append(SQUARE)


@pytest.mark.parametrize("family", MAIN)
def test_a_sampled_placeholder_is_a_token_like_any_other(folder_of, family):
    ours = Seeing(folder_of(family))
    prompt = ours.prompt(WIDE) + [ours.processor.placeholder] * 2
    prompt += ours.chat.next_prompt(prompt[-1], illustrated(TALL, ""))
    with (engine := NativeEngine(decoder_for(ours.model), 4096, encoder=ours.encoder)).awake():
        (reply,) = generate(engine, [request(prompt, temperature=1)])
    target = Target(prompt + reply.tokens, range(len(prompt), len(prompt) + len(reply.tokens)))
    assert_near(ours.scorer(17).logprobs([target]), torch.tensor(reply.logprobs), 1e-4)


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
def test_a_placeholders_name_in_someones_text_stays_text(folder_of, family, role):
    ours = Seeing(folder_of(family))
    messages = [{"role": role, "content": ours.processor.markup}, {"role": "user", "content": illustrated(WIDE, "")}]
    prompt = ours.chat.first_prompt(Brief(), messages)
    assert len(images_in(prompt)) == 1
    assert ours.processor.placeholder not in prompt


def test_a_template_for_text_alone_gets_the_models_markup(folder_of):
    ours = Seeing(folder_of("qwen2_5_vl"))
    expected = ours.prompt("A ", WIDE, " b")
    ours.tokenizer.chat_template = ours.tokenizer.chat_template.replace("m.content is string", "true")
    ours.chat = Formats(ours.tokenizer, RolloutConfig(), ours.processor).chat
    assert ours.prompt("A ", WIDE, " b") == expected


def test_the_cache_is_bounded_and_drops_the_least_recently_used(folder_of):
    ours = Seeing(folder_of("qwen3_5"), capacity=2 * 12 * 32 * 4)
    first, second, third = (image for _, image in images_in(ours.prompt(WIDE, OTHER_WIDE, noise(5, 48, 16))))
    counts = []
    for image in (first, second, first, third, first, second):
        ours.encoder.features(image)
        counts.append(ours.encoder.take_count())
    assert counts == [1, 1, 0, 1, 0, 1]


def test_an_image_travels_with_its_tokens_and_goes_with_them(folder_of):
    ours = Seeing(folder_of("qwen3_5"))
    prompt = ours.prompt(noise(77))
    key = images_in(prompt)[0][1].key
    ids = list(map(int, prompt))
    sent = pickle.dumps(prompt)
    del prompt
    gc.collect()
    with pytest.raises(KeyError):
        patches.image_with(key)
    received = pickle.loads(sent)
    assert received == ids
    assert patches.image_with(key).picture.pixels().tobytes() == noise(77).tobytes()


def test_the_processors_options_are_followed_and_checked(folder_of):
    folder = folder_of("idefics3")
    counts = [
        images_in(Seeing(folder, do_image_splitting=splits).prompt(SQUARE))[0][1].count for splits in (True, False)
    ]
    assert counts == [20, 4]
    with pytest.raises(UserError, match=r"Unknown key vision\.processor\.do_splitting.*do_image_splitting"):
        Seeing(folder, do_splitting=False).processor.check()


@pytest.mark.exhaustive
def test_the_real_smolvlm():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    options = {"size": {"longest_edge": 512}}
    ours = Seeing(name, **options)
    reference = Reference(name, **options)
    turns = [([WIDE, "What is it?"], "Noise."), (["And ", TALL], "More noise.")]
    ids, images = whole_conversation(reference, turns)
    spaced = [(parts, f" {reply}") for parts, reply in turns]  # its generation prompt ends before the space
    target = ours.conversation(*spaced)
    assert plain_ids(target.tokens) == ids
    with torch.no_grad():
        assert_near(ours.scorer(50).logprobs([target]), reference.logprobs(ids, images, target.scored), 1e-4)
