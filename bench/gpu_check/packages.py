"""The small packages that a GPU machine tends to lack: the config's validator, fla-core and the head's peers.

They go into a folder of the checkout, and never into the machine's own Python.
"""

import importlib
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / ".gpu-wheels"
_SITE = WHEELS / f"python{sys.version_info.major}.{sys.version_info.minor}"
_REQUIRED = {"pydantic": "pydantic>=2.10"}
# Their own requirements are large, and the kernels that are used here do without them.
_PEERS = {"trl": "trl", "verl": "verl", "liger_kernel": "liger-kernel", "fla": "fla-core", "einops": "einops"}
_PINS = "--constraint", str(ROOT / "constraints.txt")


def download():
    """Fetch wheels for every Python that the project supports, for a GPU machine without a network."""
    options = "--dest", WHEELS, "--only-binary=:all:", "--platform=manylinux2014_x86_64", *_PINS
    for python in ("3.11", "3.12", "3.13", "3.14"):
        _pip("download", *options, f"--python-version={python}", *_REQUIRED.values()).check_returncode()
    _pip("download", *options, "--no-deps", *_PEERS.values()).check_returncode()


def provide():
    """Install what is missing, from the wheels if they are here, for this process and its children."""
    if _SITE.is_dir():
        _use_site()
    source = ["--no-index", "--find-links", WHEELS] if any(WHEELS.glob("*.whl")) else ["--retries=0", "--timeout=5"]
    for packages, options in ((_REQUIRED, []), (_PEERS, ["--no-deps"])):
        if missing := [name for module, name in packages.items() if find_spec(module) is None]:
            if _pip("install", "--target", _SITE, "--upgrade", *_PINS, *source, *options, *missing).returncode:
                print(
                    f"Could not install {', '.join(missing)}, so the checks that need that will not run. Run `make "
                    f"gpu-check` on a machine with a network and no GPU, and bring its {WHEELS.name} folder along.",
                    flush=True,
                )
            _use_site()


def _use_site():
    """In front, since pydantic may need newer helpers than the machine has."""
    if str(_SITE) not in sys.path:
        sys.path.insert(0, str(_SITE))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")]))
    importlib.invalidate_caches()


def _pip(command, *arguments):
    return subprocess.run([sys.executable, "-m", "pip", command, "--quiet", *map(str, arguments)])
