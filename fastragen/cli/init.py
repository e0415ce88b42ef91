"""`fastragen init`: print a preset, with its comments, as a config to start from."""

import argparse

from fastragen.cli.shared import describe_presets
from fastragen.config.loading import preset_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("preset", metavar="PRESET", help=describe_presets())


def run(arguments: argparse.Namespace) -> None:
    print(preset_text(arguments.preset), end="")
