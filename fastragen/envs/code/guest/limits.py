"""Limit the time, memory and processes of the process that calls this."""

import ctypes
import os
import resource
import struct
import sys

# For each machine: its audit id, then the numbers of clone, and of fork, vfork, unshare, memfd_create and shmget.
_SYSCALLS = {
    "x86_64": (0xC000003E, 56, (57, 58, 272, 319, 29)),
    "aarch64": (0xC00000B7, 220, (97, 279, 194)),
}
_CLONE3 = 435
_CLONE_THREAD = 0x10000
_PR_SET_PDEATHSIG = 1
_SIGKILL = 9  # importing `signal` would slow every start


def confine(limits: dict[str, int], parent: int | None) -> None:
    if parent is not None and sys.platform == "linux":
        die_with(parent)
    for name, value in limits.items():
        if name != "RLIMIT_AS" or sys.platform == "linux":  # macOS refuses to set it
            resource.setrlimit(getattr(resource, name), (value, value))
    if sys.platform == "linux":
        forbid_processes()
    else:
        resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))


def die_with(parent: int) -> None:
    """Be killed when the parent ends. Code that sleeps would never reach the limit on CPU time."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_SIGKILL))
    if os.getppid() != parent:  # it has ended already
        os._exit(1)


def forbid_processes() -> None:
    """Stop this process from starting others.

    This uses seccomp, as RLIMIT_NPROC does not bind root. In one process, the limits on time and memory are totals.
    """
    machine, clone, forbidden = _SYSCALLS[os.uname().machine]
    load = 0x20
    equal = 0x15
    at_least = 0x35
    has_bits = 0x45
    finish = 0x06
    allow, refuse, unknown = ((finish, 0, 0, verdict) for verdict in (0x7FFF0000, 0x50001, 0x50026))
    rules = [(load, 0, 0, 4), (equal, 1, 0, machine), refuse, (load, 0, 0, 0), (at_least, 0, 1, 0x40000000), refuse]
    for number in forbidden:
        rules += [(equal, 0, 1, number), refuse]
    rules += [(equal, 0, 1, _CLONE3), unknown]  # its flags cannot be inspected, and libc then uses clone
    rules += [(equal, 0, 3, clone), (load, 0, 0, 16), (has_bits, 1, 0, _CLONE_THREAD), refuse, allow]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = ctypes.create_string_buffer(struct.pack("HP", len(rules), ctypes.addressof(code)))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    zero = ctypes.c_ulong(0)
    if prctl(38, ctypes.c_ulong(1), zero, zero, zero) or prctl(22, ctypes.c_ulong(2), program, zero, zero):
        raise OSError(ctypes.get_errno(), "seccomp is not available")
