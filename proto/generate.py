"""Generate the Python modules of the .proto files in this directory, or check that they are current."""

import argparse
import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

PROTO = Path(__file__).resolve().parent
SOURCE_ROOT = PROTO.parent / "agent"

# A module lives in the `wire` subpackage of the package that speaks its protocol.
PACKAGE_BY_PREFIX = {
    "cri": "nri",
    "dra": "dra",
    "nri": "nri",
    "pod": "podresources",
    "registration": "dra",
    "ttrpc": "nri",
}


def module_path(proto: Path) -> str:
    for prefix, package in PACKAGE_BY_PREFIX.items():
        if proto.name.startswith(prefix):
            return f"numapin/{package}/wire/{proto.name}"
    sys.exit(f"{proto.name} belongs to no package: add it to PACKAGE_BY_PREFIX in proto/generate.py")


def generate() -> dict[Path, bytes]:
    """The generated files, by their path under the source root."""
    names = {proto: module_path(proto) for proto in sorted(PROTO.glob("*.proto"))}
    with tempfile.TemporaryDirectory() as out:
        mapped = [f"--proto_path={name}={proto}" for proto, name in names.items()]
        if protoc.main(["protoc", *mapped, f"--python_out={out}", f"--pyi_out={out}", *names.values()]):
            sys.exit("protoc failed")
        return {path.relative_to(out): path.read_bytes() for path in Path(out).rglob("*_pb2.py*")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing, and fail if a module is out of date")
    check = parser.parse_args().check

    wanted = generate()
    present = {path.relative_to(SOURCE_ROOT): path.read_bytes() for path in SOURCE_ROOT.glob("*/*/wire/*_pb2.py*")}
    stale = sorted(path for path in wanted.keys() | present.keys() if wanted.get(path) != present.get(path))
    if check and stale:
        sys.exit(f"out of date: {', '.join(map(str, stale))}\nrun: python proto/generate.py")
    for path in stale:
        target = SOURCE_ROOT / path
        if path in wanted:
            target.parent.mkdir(exist_ok=True)
            target.write_bytes(wanted[path])
        else:
            target.unlink()


if __name__ == "__main__":
    main()
