"""Container images, built with buildah and no registry."""

import shutil
from pathlib import Path

from e2e.harness import debian
from e2e.harness.cache import CACHE, CHECKOUT, cached
from e2e.harness.shell import run
from tests.support.tools import KUBERNETES_VERSION, tool

AGENT = "localhost/numapin:e2e"
RELEASED = "localhost/numapin:released"
RELEASED_COMMIT = "a53d44d"
BUSYBOX = "localhost/busybox:e2e"
SCHEDULER = f"localhost/kube-scheduler:v{KUBERNETES_VERSION}"
BASE = "localhost/python:e2e"
LOADER = "/lib64/ld-linux-x86-64.so.2"  # conda-forge's kube-scheduler needs it, though no library

# pip in the build reaches the index that pip on this machine reaches.
PIP_SETTINGS = (Path("/etc/pip.conf"), Path("/etc/ssl/certs/ca-certificates.crt"))


def build_images():
    """Build the agent from the checkout. Returns an OCI layout that holds it, kube-scheduler and the tests' busybox."""
    directory = cached("images", _build_bases, Path(__file__), Path(debian.__file__), tool("kube-scheduler"))
    mounts = [f"--volume={path}:{path}:ro" for path in PIP_SETTINGS if path.exists()]
    options = ["--layers", "--isolation=chroot", "--pull-never", f"--build-arg=BASE_IMAGE={BASE}", f"--tag={AGENT}"]
    _buildah(directory, "build", *options, *mounts, CHECKOUT)

    return _layout(directory, AGENT, BUSYBOX, SCHEDULER)


def build_released():
    """Returns the last release's chart, and a layout with its source laid over the agent's image."""
    directory, checkout = CACHE / "images", CACHE / "released"
    checkout.mkdir(exist_ok=True)
    run("git", "-C", CHECKOUT, "archive", f"--output={checkout}.tar", RELEASED_COMMIT, "agent", "deploy")
    run("tar", "xf", f"{checkout}.tar", "-C", checkout)
    container = _buildah(directory, "from", "--pull-never", AGENT).strip()
    _buildah(directory, "add", container, checkout / "agent", "/released")
    _buildah(directory, "run", "--isolation=chroot", container, "python3", "-m", "compileall", "-q", "/released")
    _buildah(directory, "config", "--env=PYTHONPATH=/released", container)
    _buildah(directory, "commit", "--rm", container, RELEASED)
    return checkout / "deploy/helm/numapin", _layout(directory, RELEASED)


def _layout(directory, *images):
    layout = directory / "layout"
    shutil.rmtree(layout, ignore_errors=True)
    for image in images:
        _buildah(directory, "push", image, f"oci:{layout}:{image}")
    return layout


def _build_bases(directory):
    python = directory / "python.tar"
    debian.bootstrap(python, ["python3", "python3-venv", "ca-certificates", "libstdc++6"])
    _commit(directory, python, BASE, "python3")
    python.unlink()

    busybox = directory / "busybox"
    (busybox / "bin").mkdir(parents=True)
    shutil.copy("/bin/busybox", busybox / "bin")
    run("chroot", busybox, "/bin/busybox", "--install", "-s", "/bin")
    # As process 1, sleep would ignore SIGTERM. The image also serves as every pod's sandbox.
    _commit(directory, busybox, BUSYBOX, """["sh", "-c", "trap 'exit 0' TERM; sleep 1d & wait"]""")
    shutil.rmtree(busybox)

    scheduler = directory / "scheduler"
    (scheduler / "bin").mkdir(parents=True)
    shutil.copy(tool("kube-scheduler"), scheduler / "bin")
    (scheduler / "lib64").mkdir()
    shutil.copy(LOADER, scheduler / "lib64")
    _commit(directory, scheduler, SCHEDULER, "kube-scheduler")
    shutil.rmtree(scheduler)


def _commit(directory, root, image, command):
    container = _buildah(directory, "from", "scratch").strip()
    _buildah(directory, "add", container, root, "/")
    _buildah(directory, "config", "--env=PATH=/usr/local/bin:/usr/bin:/bin", f"--cmd={command}", container)
    _buildah(directory, "commit", "--rm", container, image)


def _buildah(directory, *arguments):
    return run("buildah", f"--root={directory / 'storage'}", f"--runroot={directory / 'run'}", *arguments)
