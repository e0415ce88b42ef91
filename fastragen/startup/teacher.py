"""Check that a teacher suits its student, from their configs and tokenizers alone."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastragen.config.schema import Config
from fastragen.envs.task.protocol import LoadedTask
from fastragen.errors import ModelError, UserError
from fastragen.model.hf.architecture import read_model_config
from fastragen.model.io.loading import inspect_model
from fastragen.model.scoring import NO_IMAGES_FOR_A_TEACHER
from fastragen.startup.shape import Shape
from fastragen.startup.trained import is_whole


def teachers_config(config: Config) -> Any:
    """Return the teacher's model config, or None without a teacher."""
    if (name := config.teacher.location) is None:
        return None
    if not is_whole(name):
        raise UserError(
            f"teacher.name: {name} is an adapter or a checkpoint. Run `fastragen export {name} FOLDER --merged`, and "
            "give that folder."
        )
    with naming_the_teacher():
        return read_model_config(name)


@contextmanager
def naming_the_teacher() -> Iterator[None]:
    """Inside, a fault of a model's files is put down to `teacher.name`, and not to `model.name`."""
    try:
        yield
    except ModelError as error:
        raise UserError(f"teacher.name: {error.problem}") from error


def check_teacher(config: Config, tokenizer: Any, shape: Shape, tasks: Mapping[str, LoadedTask]) -> None:
    """`tokenizer` and `shape` are the student's."""
    if (name := config.teacher.location) is None or shape.teacher is None:
        return
    with naming_the_teacher():
        theirs = inspect_model(name)[1]
    if difference := _first_difference(tokenizer, theirs):
        raise UserError(
            f"The teacher {name} has another tokenizer than {config.model.name}: {difference}. Their distributions "
            "cannot be compared. Choose a teacher of the same family, or imitate its replies with `fastragen sft`."
        )
    if shape.shares_prefixes != shape.teacher.shares_prefixes:
        one, its_shape = ("teacher", shape.teacher) if shape.shares_prefixes else ("student", shape)
        raise UserError(
            f"A teacher is scored in its student's passes, but the {one} cannot share prefixes and the other can: "
            f"{its_shape.abilities.obstacle}. Choose a teacher of the student's architecture."
        )
    if any(task.gives_images for task in tasks.values()):
        raise UserError(NO_IMAGES_FOR_A_TEACHER)


def _first_difference(ours: Any, theirs: Any) -> str | None:
    """Say where an id means different things. The teacher may have added tokens where the student has padding."""
    student, teacher = ({index: token for token, index in own.get_vocab().items()} for own in (ours, theirs))
    for index in sorted(student.keys() | (teacher.keys() - theirs.added_tokens_decoder.keys())):
        if student.get(index) != teacher.get(index):
            names = (repr(own[index]) if index in own else "no token" for own in (student, teacher))
            return "id {} is {} for the student, and {} for the teacher".format(index, *names)
    return None
