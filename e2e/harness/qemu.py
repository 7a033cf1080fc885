"""QEMU from the guest's Debian release, whatever this machine has.

Under QEMU 7.2, a guest with many CPUs now and then panics while its kernel patches its own code.
"""

from pathlib import Path

from e2e.harness import debian
from e2e.harness.cache import cached


def qemu_command():
    root = cached("qemu", _unpack, Path(__file__), Path(debian.__file__))
    libraries = root / "usr/lib/x86_64-linux-gnu"
    return (
        *("env", f"QEMU_MODULE_DIR={libraries / 'qemu'}"),
        *(libraries / "ld-linux-x86-64.so.2", "--library-path", libraries, root / "usr/bin/qemu-system-x86_64"),
        *("-L", root / "usr/share/qemu", "-L", root / "usr/share/seabios"),
    )


def _unpack(directory):
    debian.bootstrap(directory, ["qemu-system-x86"], variant="extract")
