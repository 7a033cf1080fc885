"""Builds and runs tests/nri-driver, the runtime that is played by upstream's own adaptation library."""

import json
import shutil
import subprocess

from numapin.host.paths import HostPaths
from tests.support.shared import CHECKOUT

MODULE_FILES = {"oldest": "oldest.mod", "newest": "go.mod"}


def build(release="newest"):
    """Returns the directory that holds the programs `nri-driver` and `baseline`."""
    if not shutil.which("go"):
        raise RuntimeError("Go is needed to build tests/nri-driver; install it and put it on the PATH")
    programs = CHECKOUT / ".cache/nri-driver" / release
    packages = "./..." if release == "newest" else "."
    command = ["go", "build", f"-modfile={MODULE_FILES[release]}", f"-tags={release}", "-o", f"{programs}/", packages]
    subprocess.run(command, cwd=CHECKOUT / "tests/nri-driver", check=True)
    return programs


def start_steps(pod, container, show=False):
    """The events from a new pod to its running container."""
    return [{"do": "RunPodSandbox", "pod": pod}, *container_steps(container, show)]


def container_steps(container, show=False):
    later = ("PostCreateContainer", "StartContainer", "PostStartContainer")
    create = {"do": "CreateContainer", "container": container, "show": show}
    return [create, *({"do": event, "id": container["id"]} for event in later)]


def end_steps(pod, container, show=False):
    return [
        {"do": "StopContainer", "id": container["id"], "show": show},
        {"do": "StopPodSandbox", "id": pod["id"]},
        {"do": "RemoveContainer", "id": container["id"]},
        {"do": "RemovePodSandbox", "id": pod["id"]},
    ]


class NriDriver:
    """A context manager. It listens on the NRI socket under a host root."""

    def __init__(self, programs, root):
        self.socket = HostPaths.under(root).nri_socket
        self.log_file = root / "nri-driver.log"
        self.arguments = []
        self._program = programs / "nri-driver"

    def __enter__(self):
        with self.log_file.open("w") as log:
            command = [self._program, f"-socket={self.socket}", *self.arguments]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
        self.run([])  # it reads steps only once it listens
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def attempt(self, steps):
        """The result of each step, failed or not."""
        self._process.stdin.write(json.dumps(steps).encode() + b"\n")
        self._process.stdin.flush()
        line = self._process.stdout.readline()
        assert line, f"the driver has ended:\n{self.log_file.read_text()[-2000:]}"
        return json.loads(line)

    def run(self, steps):
        results = self.attempt(steps)
        for step, result in zip(steps, results, strict=True):
            assert "error" not in result, f"{step['do']}: {result['error']}"
        return results

    def wait_for_plugin(self, seconds=60):
        """The result of the next Synchronize."""
        return self.run([{"do": "AwaitPlugin", "micros": seconds * 10**6}])[0]

    def inspect(self):
        """`containers` has each one's cpus, mems, quota and env by id; `unsolicited` counts those calls."""
        return self.run([{"do": "Inspect"}])[0]["shown"]
