"""An audit hook that records each address that Python reaches for and each program that it starts.

It refuses all but loopback before anything is sent, and any program but Python, in which it could not watch.
As `sitecustomize.py` on PYTHONPATH it works in child processes, so it imports nothing of the tests'.
"""

import ipaddress
import json
import os
import sys
from pathlib import Path

VARIABLE = "FASTRAGEN_TEST_LOOPBACK_LOG"  # the hook does nothing without it
_LOOKUPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")
_SENDS = ("socket.connect", "socket.sendto", "socket.sendmsg", "socket.bind")
_STARTS = ("subprocess.Popen", "os.exec", "os.posix_spawn", "os.system")
_OFFLINE_PROGRAMS = ("git", "true", "uname", "file", "ldconfig")  # libraries ask these about the machine


def _is_loopback(host):
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _hook(event, arguments):
    if event not in (*_LOOKUPS, *_SENDS, *_STARTS) or VARIABLE not in os.environ:
        return
    target = arguments[1] if event in _SENDS else arguments[0]
    if event in _SENDS and not isinstance(target, tuple):  # a Unix socket, or one that is connected already
        return
    target = os.fsdecode((target[0] if isinstance(target, tuple) else target) or "")
    name = Path(target).name
    is_local = name.startswith("python") or name in _OFFLINE_PROGRAMS if event in _STARTS else _is_loopback(target)
    with Path(os.environ[VARIABLE]).open("a") as log:
        log.write(json.dumps({"pid": os.getpid(), "event": event, "target": target, "is_local": is_local}) + "\n")
    if not is_local:
        raise PermissionError(f"The test refuses {event} of {target}.")


sys.addaudithook(_hook)
