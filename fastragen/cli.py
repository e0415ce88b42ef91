"""The `fastragen` command."""

import argparse
import logging
import sys
from collections.abc import Sequence

from fastragen import __version__
from fastragen.config_file import dump_config, load_config, preset_names, preset_text
from fastragen.envs import load_task
from fastragen.errors import RunError, UserError
from fastragen.run.folder import RunFolder


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    # argparse stops collecting overrides at the first flag.
    if rest and (arguments.command != "train" or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)} (a setting is written key.path=value)")
    logger, notices = logging.getLogger("fastragen"), _Notices()
    logger.addHandler(notices)
    try:
        if arguments.command == "init":
            print(preset_text(arguments.preset), end="")
        else:
            _train(arguments, [*arguments.overrides, *rest])
    except (UserError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(notices)
    return 0


def _train(arguments: argparse.Namespace, overrides: list[str]) -> None:
    config = load_config(arguments.config, overrides)
    load_task(config.env)
    if arguments.dry_run:
        print(dump_config(config), end="")
        return
    RunFolder(config).check_free()  # before the slow imports

    from transformers.utils.logging import disable_progress_bar

    from fastragen.trainer import Trainer

    if not sys.stderr.isatty():
        disable_progress_bar()
    Trainer(config).run()


def _parser() -> argparse.ArgumentParser:
    presets = ", ".join(preset_names())
    parser = argparse.ArgumentParser(prog="fastragen", description="A fast trainer for multi-turn LLM agents.")
    parser.add_argument("--version", action="version", version=f"fastragen {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    train = commands.add_parser("train", help="train a model", allow_abbrev=False)
    train.add_argument("config", metavar="CONFIG", help=f"a YAML file, or a preset: {presets}")
    train.add_argument("overrides", nargs="*", default=[], metavar="key.path=value", help="such as train.steps=20")
    train.add_argument("--dry-run", action="store_true", help="print the resolved config and stop")

    init = commands.add_parser("init", help="print a commented config")
    init.add_argument("preset", metavar="PRESET", help=presets)
    return parser


class _Notices(logging.Handler):
    """Looks up stderr for each record, because the live bar swaps it in order to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"note: {record.getMessage()}", file=sys.stderr, flush=True)
