import argparse
import subprocess
import sys
from pathlib import Path

import atheris

# Generated modules hold no logic, and the others would only slow the fuzzer down.
with atheris.instrument_imports(include=["numapin"], exclude=["numapin.nri.wire"]):
    from fuzz.targets import TARGETS

FINDINGS = Path(__file__).resolve().parents[1] / ".cache" / "fuzz"


def fuzz(name: str, seconds: int) -> None:
    """Never returns. An input that fails is saved beside the corpus, and the exit code is then not 0."""
    target = TARGETS[name]
    corpus = FINDINGS / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    limits = [f"-max_total_time={seconds}", "-timeout=10", "-rss_limit_mb=512", "-malloc_limit_mb=128"]
    atheris.Setup(
        [sys.argv[0], *limits, f"-artifact_prefix={corpus}-", "-print_final_stats=1", str(corpus)], target.check
    )
    atheris.Fuzz()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fuzz")
    parser.add_argument("--seconds", type=int, default=600, help="for each target (default: 600)")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"any of {', '.join(TARGETS)} (default: all)")
    arguments = parser.parse_args()
    names = arguments.targets or list(TARGETS)
    if unknown := [name for name in names if name not in TARGETS]:
        parser.error(f"no target {unknown[0]}; use any of {', '.join(TARGETS)}")
    if len(names) == 1:
        fuzz(names[0], arguments.seconds)
    command = [sys.executable, "-m", "fuzz", f"--seconds={arguments.seconds}"]
    if failed := [name for name in names if subprocess.run([*command, name]).returncode]:
        sys.exit(f"failed: {', '.join(failed)}; the inputs are in {FINDINGS}")


main()
