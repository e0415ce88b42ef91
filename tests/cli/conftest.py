import json

import pytest

from fastragen.cli.program import main


@pytest.fixture
def diagnose(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(["diagnose", *map(str, arguments), "--json"]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return run
