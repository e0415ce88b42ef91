"""Write a config down safely: without its secrets, and with each `${NAME}` as the user wrote it."""

from typing import Any

from pydantic import BaseModel, PrivateAttr, ValidationInfo, model_validator

from fastragen.config.objects import name_of
from fastragen.config.variables import Reference, key_of, leaves, with_value
from fastragen.redaction import HIDDEN, redacted, remember_secrets, without_commands

SAVED = "saved"  # as the context of a validation: the config is only read, so it may lack its secrets


class Storable(BaseModel):
    """The part of `Config` that deals with secrets and environment variables."""

    _references: list[Reference] = PrivateAttr([])

    @model_validator(mode="before")
    @classmethod
    def _has_its_secrets(cls, values: Any, info: ValidationInfo) -> Any:
        """Refuse a saved config that lacks a secret. Remember the secrets, before any message can quote one."""
        if not isinstance(values, dict):
            return values
        plain = {name: dict(own) if isinstance(own, BaseModel) else own for name, own in values.items()}
        remember_secrets(plain)
        lacking = [key_of(place) for place, value in leaves(plain) if isinstance(value, str) and HIDDEN in value]
        if lacking and info.context != SAVED:
            raise ValueError(
                f"This config was saved without the secret in {' and in '.join(lacking)}. Give the whole value again, "
                f"as {lacking[0]}=VALUE, or as {lacking[0]}='${{NAME}}' to read it from the environment"
            )
        return values

    def written_out(self) -> dict[str, Any]:
        """Return every key as it is saved: without secrets, with `${NAME}` as written, and an object by its name.

        Under `variables` are those that commands need in order to read the run.
        """
        references = self._references_in_force()
        variables = {name: value for reference in references for name, value in reference.public.items()}
        return redacted(_as_written(self._as_json(), references)) | ({"variables": variables} if variables else {})

    def comparable(self) -> dict[str, Any]:
        """Return every key as a saved config gives it back: without secrets, and with public variables filled in."""
        private = [reference for reference in self._references_in_force() if not reference.public]
        return redacted(_as_written(self._as_json(), private))

    def shareable(self) -> dict[str, Any]:
        """Return every key for others to see, as in a report. That also leaves out commands."""
        return without_commands(self.comparable())

    def as_given(self) -> dict[str, Any]:
        """Return the keys from which this config can be built again, with its secrets and its objects."""
        values = {name: dict(section) if isinstance(section, BaseModel) else section for name, section in self}
        return _as_written(values, self._references_in_force())

    def note_references(self, references: list[Reference]) -> None:
        """Record which values came from the environment, so that they are saved as they were written."""
        found = dict(leaves(self._as_json())) if references else {}
        self._references = [own._replace(value=found.get(own.place)) for own in references]

    def _references_in_force(self) -> list[Reference]:
        """Leave out those whose values a copy of the config has replaced."""
        found = dict(leaves(self._as_json())) if self._references else {}
        return [own for own in self._references if own.place in found and found[own.place] == own.value]

    def _as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", fallback=name_of)


def by_key(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested values under dotted keys, such as "train.lr"."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict) and value:
            flat |= by_key(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def _as_written(values: dict[str, Any], references: list[Reference]) -> dict[str, Any]:
    for reference in references:
        values = with_value(values, reference.place, reference.written)
    return values
