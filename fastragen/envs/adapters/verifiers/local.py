"""Keep the verifiers library on this machine. It has no setting for that, so parts of it are replaced.

settings.py checks a config, but an environment's code can also make judges, runtimes and tunnels of its own.
"""

import os
import re
import secrets
import sys
import tomllib
from contextvars import ContextVar
from copy import copy
from functools import cache
from hashlib import sha256
from importlib.metadata import PackageNotFoundError, version
from typing import Any, ClassVar, NoReturn

from packaging.requirements import Requirement
from pydantic import PrivateAttr
from verifiers.v1 import runtimes
from verifiers.v1.clients import EvalClientConfig, base, eval
from verifiers.v1.harnesses import null
from verifiers.v1.interception import InterceptionServer
from verifiers.v1.interception.tunnel import PrimeTunnel

from fastragen.envs.adapters.verifiers.chat_loop import ChatLoop
from fastragen.envs.agent.guardian import KEY_VARIABLE, Guardian, kill_holders
from fastragen.envs.agent.running import Endpoint
from fastragen.errors import UserError

CLOUD = "Prime Intellect's cloud, which fastragen does not use"
_CLOUD_URL = re.compile(r"\s*\w+://([^/?#]*[.@])?(pinference|primeintellect)\.(ai|io)\.?([:/?#]|$)", re.IGNORECASE)
_SCRIPT_METADATA = re.compile(r"^# /// script\n(.*?)^# ///$", re.MULTILINE | re.DOTALL)
_KEY_UNUSED = "FASTRAGEN_UNSET"  # the library's default variable would bring in the user's account with its maker

refusals: ContextVar[list[str]] = ContextVar("refusals")  # those of the episode in progress
_guardian = Guardian()


def is_in_the_cloud(url: str) -> bool:
    return bool(_CLOUD_URL.match(url))


class _EndpointConfig(EvalClientConfig):
    """Carries an episode's key. The library would read it from a variable, which all episodes share."""

    _endpoint: Endpoint = PrivateAttr()


def client_for(endpoint: Endpoint) -> Any:
    config = _EndpointConfig(base_url=endpoint.base_url, api_key_var=_KEY_UNUSED)
    config._endpoint = endpoint
    return config


class LocalRuntime(runtimes.SubprocessRuntime):
    """The runtime `subprocess`, but it installs nothing, and none of its processes outlives it or the run."""

    folders: ClassVar[set[str]] = set()  # of environments that are not installed, for their tool servers to import
    _mark: str | None = None

    def process_env(self, env: dict[str, str]) -> dict[str, str]:
        # Not the endpoint's key, with which a tool could add calls to the episode.
        if self._mark is None:
            self._mark = f"none-{secrets.token_hex(16)}"
            _guardian.watch(self._mark)
        # Its processes start in a folder of their own, where a relative path would mean something else.
        inherited = map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
        ours = {KEY_VARIABLE: self._mark, "PYTHONPATH": os.pathsep.join([*inherited, *sorted(self.folders)])}
        return ours | super().process_env(env)

    async def prepare_uv_script(self, script: str | bytes, env: Any = None, *, activate: bool = True) -> list[str]:
        """Return the command that runs a script with this Python. The library would download uv, and packages."""
        text = script if isinstance(script, str) else script.decode()
        if missing := _missing_for(text):
            _refuse(f"A script of the environment needs packages. Run `pip install {' '.join(map(repr, missing))}`.")
        path = self.workdir / f".script-{sha256(text.encode()).hexdigest()}.py"
        if not path.exists():
            path.write_text(text, encoding="utf-8")
        return [sys.executable, "-P", str(path)]

    async def teardown(self) -> None:
        try:
            await super().teardown()
        finally:
            self.cleanup()

    def cleanup(self) -> None:
        if (mark := self._mark) is not None:
            self._mark = None
            kill_holders([mark])
            _guardian.forget(mark)
        super().cleanup()


def keep_local() -> None:
    """Change the library for the rest of this process, and keep its calls to loopback away from any HTTP_PROXY."""
    _replace_parts()
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if direct != "*":
        hosts = dict.fromkeys([*filter(None, direct.split(",")), "127.0.0.1", "localhost"])
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(hosts)


@cache
def _replace_parts() -> None:
    build_client, client_of = base.build_async_httpx, InterceptionServer._client

    def build_checked_client(config: Any) -> Any:
        if is_in_the_cloud(config.base_url):
            _refuse(f"The environment made a client for {config.base_url}, in {CLOUD}. Give it another base_url.")
        return build_client(config)

    def client_with_the_key(server: Any, config: Any) -> Any:
        if not isinstance(config, _EndpointConfig):
            return client_of(server, config)
        # Copies share one pool of connections. The server would keep a client for each config until it stops.
        client = copy(client_of(server, EvalClientConfig(base_url="", api_key_var=_KEY_UNUSED)))
        client.base_url, client.api_key = config.base_url, config._endpoint.api_key
        return client

    def refuse_to_make(made: Any, *_: Any, **__: Any) -> None:
        _refuse(f"The environment made a {type(made).__name__}, which would send episodes through {CLOUD}.")

    base.build_async_httpx = eval.build_async_httpx = build_checked_client
    InterceptionServer._client = client_with_the_key
    for kind in (PrimeTunnel, runtimes.PrimeRuntime, runtimes.ModalRuntime, runtimes.E2BRuntime):
        kind.__init__ = refuse_to_make
    runtimes.SubprocessRuntime = LocalRuntime
    null.NullHarness = ChatLoop


def _refuse(reason: str) -> NoReturn:
    refusals.get([]).append(reason)
    raise UserError(reason)


@cache
def _missing_for(script: str) -> list[str]:
    """Return the requirements in a script's inline metadata that are not installed."""
    block = _SCRIPT_METADATA.search(script)
    metadata = tomllib.loads(re.sub(r"(?m)^# ?", "", block[1])) if block else {}
    return [line for line in metadata.get("dependencies", ()) if not _is_met(Requirement(line))]


def _is_met(requirement: Requirement) -> bool:
    if requirement.marker is not None and not requirement.marker.evaluate():
        return True
    try:
        return requirement.specifier.contains(version(requirement.name), prereleases=True)
    except PackageNotFoundError:
        return False
