"""The names that an earlier release gave a composite model's weights, in the checkpoints and adapters that it wrote.

It built Qwen3.5, Llama 4, Mllama and Emu3 as their language model alone.
"""

_OLD_PREFIXES = {"model.language_model.": "model.", "model.text_model.": "model.", "language_model.": ""}


def text_only_name(name: str) -> str:
    """Return what a parameter or a module of a composite model is called in its language model's own class."""
    for prefix, old_prefix in _OLD_PREFIXES.items():
        if name.startswith(prefix):
            return old_prefix + name.removeprefix(prefix)
    return name
