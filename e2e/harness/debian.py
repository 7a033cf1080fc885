"""Debian packages: those that this machine needs, and root file systems made from them."""

import os
import tempfile
from pathlib import Path

from e2e.harness.shell import CommandError, run

RELEASE = "trixie"
HOST_PACKAGES = (
    "buildah",
    "busybox-static",
    "curl",
    "debian-archive-keyring",
    "e2fsprogs",
    "iproute2",
    "mmdebstrap",
    "openssh-client",
    "openssl",
    "qemu-utils",
)
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
UNUSED_PATHS = ("/usr/share/doc/*", "/usr/share/info/*", "/usr/share/locale/*", "/usr/share/man/*")


def install_host_packages():
    if not all(map(_is_installed, HOST_PACKAGES)):
        run("apt-get", "update")
        environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        run("apt-get", "install", "--yes", "--no-install-recommends", *HOST_PACKAGES, env=environment)


def bootstrap(target, packages, variant="essential"):
    """Make a minimal Debian with these packages in `target`, a directory or a .tar file."""
    run(
        "mmdebstrap",
        f"--variant={variant}",
        f"--include={','.join(packages)}",
        *(f"--dpkgopt=path-exclude={path}" for path in UNUSED_PATHS),
        RELEASE,
        target,
        _mirror(),
    )


def unpack(package, release, target):
    """Unpack one package of any release into `target`, without what it depends on."""
    with tempfile.TemporaryDirectory() as directory:
        sources, lists = Path(directory, "sources.list"), Path(directory, "lists")
        lists.mkdir()  # apt deletes any other file that it finds there
        sources.write_text(f"deb [signed-by={KEYRING}] {_mirror()} {release} main\n")
        # Lists of its own, so that this machine's apt learns nothing of that release.
        settings = {"Etc::SourceList": sources, "Etc::SourceParts": "-", "State::Lists": lists, "Cache": directory}
        apt = ("env", f"--chdir={directory}", "apt-get", *(f"-oDir::{key}={value}" for key, value in settings.items()))
        run(*apt, "update", "--error-on=any")
        run(*apt, "download", f"{package}/{release}")
        run("dpkg-deb", "--extract", *Path(directory).glob("*.deb"), target)


def _is_installed(package):
    try:
        return run("dpkg-query", "--show", "--showformat=${db:Status-Status}", package) == "installed"
    except CommandError:
        return False


def _mirror():
    run("apt-get", "update")
    mirrors = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    if not mirrors:
        raise RuntimeError("apt knows no Debian mirror; the end-to-end tests need a Debian machine")
    return mirrors[0]
