"""Copies the guard, with its interpreter and libraries, into the runtime's plugin directory.

The copy needs nothing of the host, not even a shell. `installing` runs this in a process of its own, whose modules are
then the guard's. containerd 1.7 exits if a plugin cannot start, so the launcher appears only after the copy has been
synced to disk and has passed a trial.
"""

import hashlib
import os
import py_compile
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType

from numapin.errors import NumapinError
from numapin.guard.table import HOME, LAUNCHER

# A `#!` line takes one argument, but the loader needs three. So the launcher names a second script as its interpreter,
# and the kernel puts that script's own path after --library-path. The colon makes it a list that starts with lib.
_SECOND_SCRIPT = "lib:only"
_PROGRAM = "from numapin.guard.plugin import run_for_runtime\n\nrun_for_runtime()\n"
_TRIAL_SECONDS = 60


def install(modules: Iterable[ModuleType], directory: Path, on_host: Path) -> None:
    """`on_host` is the `directory` as the runtime sees it. Raises OSError or NumapinError."""
    files = _files(modules)
    digest = hashlib.sha256(b"".join(hashlib.sha256(each.read_bytes()).digest() for each in files.values()))
    version = Path(HOME, digest.hexdigest()[:12])
    script = f"#!{on_host / version / _SECOND_SCRIPT} {on_host / version / 'python3'}\n{_PROGRAM}"
    launcher, copy = directory / LAUNCHER, directory / version
    if not (launcher.exists() and launcher.read_text() == script):
        for name, source in files.items():
            _copy(source, copy / name)
        (copy / "python3._pth").write_text("modules\n")  # with this file, Python looks nowhere else
        _write_script(copy / _SECOND_SCRIPT, f"#!{on_host / version / 'ld.so'} --library-path\n")
        _write_script(draft := copy / LAUNCHER, script)
        _try_out(copy)
        for path in (*copy.rglob("*"), copy, copy.parent):
            _sync(path)
        draft.replace(launcher)
        _sync(directory)
    for older in (each for each in copy.parent.iterdir() if each.is_dir() and each != copy):
        shutil.rmtree(older)


def _files(modules: Iterable[ModuleType]) -> Mapping[str, Path]:
    """Returns the source of each file of the copy, by its path there."""
    mapped = Path("/proc/self/maps").read_text()
    loader, python = Path(re.findall(r"/\S*/ld-\S*\.so\S*", mapped)[0]), Path(sys.executable).resolve()
    files, binaries = {"ld.so": loader, "python3": python}, [python]
    for spec in filter(None, (getattr(module, "__spec__", None) for module in modules)):
        if spec.has_location:
            source = Path(spec.origin)
            package = spec.parent.replace(".", "/")
            files[str(Path("modules", package, source.name + ("c" if source.suffix == ".py" else "")))] = source
            binaries += [source] if source.suffix == ".so" else []
    for binary in binaries:
        # An extension module also needs the interpreter's symbols, which the loader reports as a failure.
        listed = subprocess.run([loader, "--list", binary], capture_output=True, text=True).stdout
        files |= {f"lib/{name}": Path(path) for name, path in re.findall(r"^\s*([^/\s]+) => (/\S+)", listed, re.M)}
    return dict(sorted(files.items()))


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # a guard that still runs has it mapped
    if source.suffix == ".py":
        py_compile.compile(str(source), str(target), doraise=True)
    else:
        shutil.copy(source, target)


def _write_script(path: Path, text: str) -> None:
    path.write_text(text)
    path.chmod(0o755)


def _try_out(copy: Path) -> None:
    """Starts the copy as the kernel will, and waits for it to register. A `noexec` mount shows here."""
    ours, theirs = socket.socketpair()
    command = [f"{copy}/ld.so", "--library-path", *(f"{copy}/{each}" for each in (_SECOND_SCRIPT, "python3", LAUNCHER))]
    with ours, theirs:
        ours.shutdown(socket.SHUT_WR)  # the guard ends once it finds that the runtime has nothing to say
        environment = {"NRI_PLUGIN_SOCKET": str(theirs.fileno())}
        done = subprocess.run(
            command, env=environment, pass_fds=[theirs.fileno()], capture_output=True, text=True, timeout=_TRIAL_SECONDS
        )
        theirs.close()
        if done.returncode or b"RegisterPlugin" not in ours.recv(4096):
            raise NumapinError(f"the copy does not start: {done.stderr.strip().rpartition(os.linesep)[2]}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
