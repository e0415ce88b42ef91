from pathlib import Path

import pytest

RELEASES = ["ba9744c", "1fbdb0a"]


@pytest.fixture(params=RELEASES)
def release(request):
    """The folder of what one release stored."""
    return Path(__file__).parent / request.param
