"""The flags of `fastragen report`. runs.py reads the runs, charts.py draws them, and page.py fills in page.html."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from fastragen.errors import missing_extra
from fastragen.terminal import one_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN_DIR")
    add("-o", "--output", metavar="FILE", help="by default report.html, in the run's folder if it is one")


def run(arguments: argparse.Namespace) -> None:
    if find_spec("plotly") is None:
        raise missing_extra("The report", "report")
    from fastragen.cli.report.page import write_report

    folders = [Path(folder).expanduser() for folder in arguments.runs]
    output = Path(arguments.output or (folders[0] if len(folders) == 1 else Path()) / "report.html").expanduser()
    write_report(folders, output)
    print(one_line(f"The report is in {output}"))
