"""Debian packages: those that this machine needs, and root file systems made from them."""

import os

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
