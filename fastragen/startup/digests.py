"""Hash a run's data, so that a resumed run can tell if it has changed."""

from fastragen.data.images import files_digest
from fastragen.run.resuming import IMAGES_SUFFIX, SFT_LABEL, Digests
from fastragen.startup.preflight import Plan


def data_digests(plan: Plan) -> Digests:
    """Return a hash of each source's rows, and another of the image files that they name."""
    digests = {label: task.data_digest for label, task in plan.tasks.items()}
    for label, task in plan.tasks.items():
        if (split := task.data_split) is not None:
            pictures = (picture for question in (*split.trained, *split.held_out) for picture in question.pictures)
            digests[label + IMAGES_SUFFIX] = files_digest(pictures)
    if plan.demonstrations is not None:
        digests[SFT_LABEL] = plan.demonstrations.digest
        digests[SFT_LABEL + IMAGES_SUFFIX] = files_digest(plan.demonstrations.pictures)
    return {label: digest for label, digest in digests.items() if digest}
