import argparse
import os
import platform
import re
import tempfile
from pathlib import Path

from bench.agents import footprint, guard, latency, reporting, scaling, startup
from bench.agents.figures import HEADER, Row
from bench.agents.nodes import NUMAPIN, Bench
from tests.support import nri_driver
from tests.support.control_plane import ControlPlane
from tests.support.shared import SHARED

MEASURES = {
    "create": latency.against_others,
    "pools": latency.with_pools,
    "busy": latency.while_busy,
    "scale": latency.at_scale,
    "synchronize": startup.synchronize,
    "linear": scaling.linear,
    "start": startup.start,
    "claims": reporting.claims,
    "writes": reporting.writes,
    "guard": guard.cost,
    "idle": footprint.idle,
    "memory": footprint.memory,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.agents")
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=f"any of {', '.join(MEASURES)} (default: all)")
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar="NAME=COMMAND",
        help="another plugin; {root}, {socket}, {node} and {kubeconfig} in its command line are filled in",
    )
    parser.add_argument("--scale", type=float, default=1, help="the share of the samples to take (default: 1)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.measures if name not in MEASURES]:
        parser.error(f"no measure {unknown[0]}; use any of {', '.join(MEASURES)}")
    if not all(re.fullmatch(r"[\w.-]+=.+", peer) for peer in arguments.peer):
        parser.error("give a peer as NAME=COMMAND")
    if not (SHARED / "machines").exists():
        parser.error(f"the benchmark runs on the sysfs dump intel-4s.tar.xz; put it in {SHARED / 'machines'}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    peers = dict(peer.split("=", 1) for peer in arguments.peer)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{os.cpu_count()} CPUs, {model[1] if model else platform.machine()}, Python {platform.python_version()}\n")
    with tempfile.TemporaryDirectory() as directory, ControlPlane(Path(directory)) as cluster:
        # As in the image, Python processes start from bytecode, which the first one writes.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = f"{directory}/bytecode"
        bench = Bench(cluster, nri_driver.build(), peers, arguments.scale)
        with bench.node(NUMAPIN) as node:
            node.start()
        print(HEADER, Row(*["---"] * len(HEADER)), sep="\n")
        for name in arguments.measures or MEASURES:
            for row in MEASURES[name](bench):
                print(row, flush=True)


if __name__ == "__main__":
    main()
