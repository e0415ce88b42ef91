"""What `collapse.alarm: recover` decides: where to go back to, and with which settings, or to give up."""

from fastragen.collapse.diagnosis import Finding, as_overrides
from fastragen.config.schema import CollapseConfig, Config
from fastragen.run.rewinding import Recovery
from fastragen.run.stopping import Ending


def plan_recovery(
    finding: Finding, config: Config, earlier: list[Recovery], step: int, back_to: int, abandoned: str
) -> Recovery:
    has_attempts = sum(own.counts for own in earlier) < config.collapse.attempts
    changes = {key: [config.value(key), new] for key, new in finding.changes.items() if config.value(key) != new}
    cause = f"{finding.evidence} {finding.cause}"
    return Recovery(step, back_to, finding.kind, cause, changes if has_attempts else {}, abandoned)


def describe(recovery: Recovery, recoveries: list[Recovery], config: Config) -> str:
    """Say what has been done. The `recoveries` end with this one."""
    found = f"At step {recovery.step}: {recovery.kind}. {recovery.cause}"
    left = f"The steps after that are in {recovery.abandoned}."
    if not recovery.changes:
        return f"{found} The run goes back to step {recovery.back_to}, and ends. {left}"
    attempt = f"Recovery {sum(own.counts for own in recoveries)} of {config.collapse.attempts}"
    remedy = as_overrides({key: new for key, (_, new) in recovery.changes.items()})
    return f"{found} {attempt} goes back to step {recovery.back_to}, with {remedy}. {left}"


def ending_of(recoveries: list[Recovery], config: Config) -> Ending | None:
    """Return the run's ending, if it has given up."""
    attempts = [own for own in recoveries if own.counts]
    if not attempts or (last := attempts[-1]).changes:
        return None
    tried = "1 recovery" if len(attempts) == 2 else f"{len(attempts) - 1} recoveries"
    reason = f"Gave up on {last.kind} after {tried}, and went back to step {last.back_to}"
    override = "collapse.alarm=warn"
    if config.collapse.attempts != (usual := CollapseConfig().attempts):  # which is refused without recovering
        override += f" collapse.attempts={usual}"
    return Ending(reason, override, is_failure=True)
