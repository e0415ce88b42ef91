"""Carry the settings that shaped a run's prompts into its model's files, so that it is served as it was trained."""

import json
from typing import Any

from fastragen.config.schema import Config
from fastragen.model.io.processor_files import ProcessorFiles, with_changes
from fastragen.rollout.formats.template import template_source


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
