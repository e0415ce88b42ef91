"""A call or a command that worked with a release is still accepted, and means the same."""

import json

from tests.release.surface import command_line, parameters_of
from tests.support.helpers import ROOT

# CHANGELOG.md has the upgrade step for each.
REMOVED = ("fastragen.config_file:load_config", "fastragen.trainer:train", "fastragen.envs.dataset:Dataset")
MOVED = {
    f"fastragen.envs.{old}": f"fastragen.envs.adapters.{new}"
    for old, new in (
        *((f"{name}_adapter", name) for name in ("gymnasium", "openenv", "reasoning_gym", "trl")),
        ("remote", "http"),
    )
}
# These defaulted to 1, and now to `eval.samples`, which is 1 in every config that a release could read.
FROM_THE_CONFIG = {("fastragen:evaluate", "samples"), ("eval", "--samples")}
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def test_every_released_call_is_still_valid(release):
    for path, released in json.loads((release / "signatures.json").read_text()).items():
        if path in REMOVED:
            assert f"`{path.replace(':', '.')}`" in (ROOT / "CHANGELOG.md").read_text()
            continue
        module, name = path.split(":")
        current = parameters_of(f"{MOVED.get(module, module)}:{name}")
        by_name = {parameter["name"]: parameter for parameter in current}
        for position, parameter in enumerate(released):
            now = by_name.pop(parameter["name"])
            if parameter["kind"] in BY_POSITION:
                assert current[position] is now and now["kind"] in (parameter["kind"], "POSITIONAL_OR_KEYWORD"), path
            if parameter["default"] is not None and (path, parameter["name"]) not in FROM_THE_CONFIG:
                assert now["default"] == parameter["default"], path
        added = [parameter for parameter in by_name.values() if not parameter["kind"].startswith("VAR_")]
        assert all(parameter["default"] is not None for parameter in added), path


def test_every_released_flag_is_still_there(release):
    current = command_line()
    for command, flags in json.loads((release / "command_line.json").read_text()).items():
        for flag, released in flags.items():
            now = current[command][flag]
            default = "None" if (command, flag) in FROM_THE_CONFIG else released["default"]
            assert (now["nargs"], now["default"]) == (released["nargs"], default), f"{command} {flag}"
            assert set(released["choices"]) <= set(now["choices"]), f"{command} {flag}"
