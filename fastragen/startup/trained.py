"""Load a trained model, however it was stored: whole, as an adapter, or as a run's checkpoint.

It comes with the chat template and the image options of its run, so that it is prompted as it was trained.
"""

import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fastragen.config.loading import load_saved_config
from fastragen.config.schema import Config
from fastragen.data.text import read_text
from fastragen.distributed.signals import raising_on_signals
from fastragen.distributed.world import World
from fastragen.errors import UserError, first_line
from fastragen.model import lora
from fastragen.model.hf.anatomy import unfreeze_towers
from fastragen.model.io.loading import Pretrained, inspect_model
from fastragen.model.io.lora_files import Adapter
from fastragen.model.io.processor_files import (
    ProcessorFiles,
    image_settings,
    read_processor_files,
    with_changes,
    write_processor_files,
)
from fastragen.model.io.saving import Weights, save_model
from fastragen.rollout.formats.template import template_source
from fastragen.run.checkpoints import Checkpoints
from fastragen.run.folder import CHAT_TEMPLATE, STARTING_MODEL
from fastragen.run.migrations import text_only_name
from fastragen.startup.fingerprint import Fingerprint

_ADAPTER = "adapter_config.json"
_CHECKPOINT = ".metadata"
_ORIGIN = "origin.txt"  # in a whole copy: where it was made from


def is_whole(name: str) -> bool:
    """Whether transformers can load it as it is."""
    path = Path(name).expanduser()
    if (path / "metrics.jsonl").exists() and not (path / "config.json").exists():
        raise UserError(f"{name} is a run's folder. Give {path / 'model'}, or one of {path / 'checkpoints'}.")
    return not any((path / marker).exists() for marker in (_ADAPTER, _CHECKPOINT))


def load_trained(name: str) -> tuple[Any, Any]:
    """Load a model, with any adapters merged in, and its tokenizer."""
    base = open_base(name)
    tokenizer = inspect_trained(name)[1]
    changed = changed_weights(name, base)
    model = base.load()
    for key, weight in changed:
        model.get_parameter(key).detach().copy_(weight)
    return model, tokenizer


def open_base(name: str) -> Pretrained:
    """Open the whole model that an adapter or a checkpoint was trained from, and refuse it if it has been replaced."""
    path = Path(name).expanduser()
    if (path / _CHECKPOINT).exists():
        return open_base_of_run(base_of(name), path.resolve().parent.parent, _config_of(path.resolve()))
    base = Pretrained(base_of(name))
    if not is_whole(name) and (fingerprint := Fingerprint.read(path)) is not None:
        fingerprint.check(base, path)
    return base


def open_base_of_run(name: str, run: Path, config: Config) -> Pretrained:
    """Open a run's starting model, and refuse it if it has changed in anything that the run's own weights lack."""
    base = Pretrained(name)
    if config.vision.train:
        unfreeze_towers(base.meta_model)
    if (fingerprint := Fingerprint.read(run)) is not None:
        fingerprint.check(base, run, unused=base.trainable_keys() if config.lora.rank is None else ())
    return base


def changed_weights(name: str, base: Pretrained, dtype: torch.dtype = torch.float32) -> Weights:
    """Return the weights that an adapter or a checkpoint has in place of its base's. They are read as they are used.

    `dtype` is the one that they will be stored in.
    """
    if (adapter := adapter_of(name, base)) is not None:
        return adapter.merged_weights(dtype)
    if needs_rounding(name, dtype):
        keys = [key for key, parameter in base.meta_model.named_parameters() if parameter.requires_grad]
        return ((key, lora.rounded_without_bias(base.read(key).to(torch.float32, copy=True), dtype)) for key in keys)
    return () if is_whole(name) else _checkpoint_weights(Path(name).expanduser().resolve(), base.meta_model)


def needs_rounding(name: str, dtype: torch.dtype) -> bool:
    """Whether this is a LoRA run's merged model/, of whose training a plain cast to `dtype` would lose most."""
    path = Path(name).expanduser().resolve()
    if dtype != torch.bfloat16 or path.name != "model" or not (path / "config.json").exists():
        return False
    is_of_a_run = all((path.parent / file).is_file() for file in ("metrics.jsonl", "config.yaml"))
    return is_of_a_run and load_saved_config(path.parent / "config.yaml").lora.rank is not None


def adapter_of(name: str, base: Pretrained) -> Adapter | None:
    """Read an adapter, or that of a checkpoint of a LoRA run. Return None for anything else."""
    path = Path(name).expanduser()
    if (path / _ADAPTER).exists():
        return Adapter.read(base, path, text_only_name)
    if is_whole(name) or (config := _config_of(path.resolve())).lora.rank is None:
        return None
    model = base.empty()
    lora.add_checked_adapters(config, model)
    return Adapter.of_parameters(base, lora.settings_of(model), _checkpoint_weights(path.resolve(), model))


def is_kept_as_adapter(path: Path) -> bool:
    """Whether this is an adapter, or a checkpoint of a run that saves its model as one."""
    return (path / _ADAPTER).exists() or _config_of(path.resolve()).lora.export == "adapter"


def inspect_trained(name: str) -> tuple[Any, Any]:
    """Return the model's config and tokenizer. No weights are read."""
    path = Path(name).expanduser()
    has_own_tokenizer = (path / _ADAPTER).exists() and (path / "tokenizer.json").exists()
    model, tokenizer = inspect_model(base_of(name), str(path) if has_own_tokenizer else None)
    if (path / _CHECKPOINT).exists():
        if (template := path.resolve().parent.parent / CHAT_TEMPLATE).is_file():
            tokenizer.chat_template = read_text(template)
        tokenizer.chat_template = template_of_run(tokenizer, _config_of(path.resolve()))
    return model, tokenizer


def processor_of(name: str, tokenizer: Any) -> ProcessorFiles:
    """Return the processor's files with the options that a model was trained with. `tokenizer` is the model's."""
    path = Path(name).expanduser()
    files = read_processor_files(base_of(name))
    if (path / _CHECKPOINT).exists():
        return processor_of_run(files, tokenizer, _config_of(path.resolve()))
    return files if is_whole(name) else files | read_processor_files(str(path))


def template_of_run(tokenizer: Any, config: Config) -> str | dict[str, str]:
    """Return the chat template that the run wrote its prompts with, with `rollout.template` as its defaults."""
    variables = json.loads(json.dumps(config.rollout.template, default=str))  # so that Jinja can read their reprs
    defaults = "".join(
        f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
        for name, value in variables.items()
        if name.isidentifier()
    )

    def with_defaults(template: str) -> str:
        return defaults + template.removeprefix(defaults)

    template = tokenizer.chat_template or template_source(tokenizer)
    if isinstance(template, dict):
        return {name: with_defaults(each) for name, each in template.items()}
    return with_defaults(template)


def processor_of_run(files: ProcessorFiles, tokenizer: Any, config: Config) -> ProcessorFiles:
    """Return the starting model's processor files as the run used them. `tokenizer` has the run's template."""
    template = tokenizer.chat_template
    has_own_template = config.model.chat_template is not None or config.rollout.template
    default = template.get("default") if isinstance(template, dict) else template
    return with_changes(files, config.vision.processor, default if has_own_template else None)


def inherited_image_options(name: str, tokenizer: Any) -> dict[str, Any]:
    """Return the settings for images in which an adapter or a checkpoint differs from its base."""
    if is_whole(name):
        return {}
    own = image_settings(processor_of(name, tokenizer))
    original = image_settings(read_processor_files(base_of(name)))
    return {key: value for key, value in own.items() if original.get(key) != value}


def inspect_start(config: Config) -> tuple[Any, Any]:
    """Return the config and tokenizer of a run's starting model, with any chat template that the run gives it."""
    model, tokenizer = inspect_trained(starting_model(config))
    if config.model.chat_template is not None:
        file = Path(config.model.chat_template).expanduser()
        if not file.is_file():
            raise UserError(f"model.chat_template: there is no file {file.absolute()!s:.200}. Give a Jinja file.")
        tokenizer.chat_template = read_text(file)
    return model, tokenizer


def base_of(name: str) -> str:
    """Return the whole model that an adapter or a checkpoint was trained from. A whole model is its own base."""
    path = Path(name).expanduser()
    if is_whole(name):
        return str(path) if name.startswith("~") else name
    if (path / _ADAPTER).exists():
        try:
            return json.loads((path / _ADAPTER).read_bytes())["base_model_name_or_path"] or ""
        except (ValueError, KeyError, TypeError) as error:
            problem = f"Cannot read the base model's name from {path / _ADAPTER} ({first_line(error)})."
            raise UserError(problem) from None
    run = path.resolve().parent.parent
    return _own_copy(run, _config_of(path.resolve()).model.location)


def starting_model(config: Config) -> str:
    """Return the location of a run's starting model: the run's own copy if it has one, or else `model.name`."""
    run = Path(config.output_dir).expanduser()
    return _own_copy(run, config.model.location) if _has_results(run) else config.model.location


def with_whole_model(config: Config, world: World) -> Config:
    """Return the config with a `model.name` that the engines can load. All ranks must call this.

    An adapter or a checkpoint is made into a whole model in the run's folder. It stays there, as the KL term, new
    adapters and a resumed run all go back to it, and the other run may delete its checkpoint.
    """
    name = world.on_main(partial(starting_model, config))
    if not is_whole(name):
        copy = Path(config.output_dir).expanduser() / STARTING_MODEL
        world.on_main(partial(save_whole, name, copy, check=partial(_check_copy, name, copy.parent)))
        name = str(copy)
    return config.model_copy(update={"model": config.model.model_copy(update={"name": name})})


def fingerprint_of_start(config: Config, starts_again: bool = False) -> Fingerprint:
    """Return the fingerprint of a run's whole starting model. Refuse to resume from another than the run began with."""
    run = Path(config.output_dir).expanduser()
    base = Pretrained(config.model.location)
    if not _has_results(run) or (recorded := Fingerprint.read(run)) is None:
        return Fingerprint.of(base)
    # The checkpoint replaces what is trained, unless the KL term or the adapters go back to it.
    is_all_used = starts_again or config.lora.rank or config.algorithm.kl_coef or base.name != recorded.name
    recorded.check(base, run, unused=() if is_all_used else base.trainable_keys())
    return recorded


@raising_on_signals()
def save_whole(
    name: str, folder: Path, dtype: torch.dtype = torch.float32, check: Callable[[Path], None] = lambda _: None
) -> None:
    """Save an adapter or a checkpoint as a model that transformers can load. `check` sees it before it is in place."""
    unfinished = folder.with_name(folder.name + ".partial")
    try:
        base = open_base(name)
        tokenizer = inspect_trained(name)[1]
        save_model(base, changed_weights(name, base, dtype), unfinished, dtype)
        tokenizer.save_pretrained(unfinished)
        write_processor_files(processor_of(name, tokenizer), unfinished)
        check(unfinished)
        shutil.rmtree(folder, ignore_errors=True)
        (unfinished / _ORIGIN).write_text(name, encoding="utf-8")
        unfinished.rename(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _check_copy(name: str, run: Path, copy: Path) -> None:
    if _has_results(run) and (recorded := Fingerprint.read(run)) is not None:
        recorded.check(Pretrained(str(copy)), run, name=name)


def _has_results(run: Path) -> bool:
    return (run / "checkpoints").exists() or (run / "model").exists()


def _own_copy(run: Path, name: str) -> str:
    """Return the folder of the run's whole copy of this model, or `name` if it has none."""
    origin = run / STARTING_MODEL / _ORIGIN
    return str(origin.parent) if origin.is_file() and origin.read_text(encoding="utf-8") == name else name


def _checkpoint_weights(path: Path, model: Any) -> Weights:
    checkpoints = Checkpoints(path.parent.parent, World())
    if fault := checkpoints.fault(path):
        raise UserError(f"{path} is damaged ({fault}).")
    return checkpoints.read_weights(path, dict(model.named_parameters()))


def _config_of(checkpoint: Path) -> Config:
    file = checkpoint.parent.parent / "config.yaml"
    if not file.is_file():
        raise UserError(f"{checkpoint} is a checkpoint, which needs its run's {file} to name the model.")
    return load_saved_config(file)
