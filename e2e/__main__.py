"""Reaches a cluster that NUMAPIN_E2E_KEEP left running."""

import sys

from e2e.harness.cluster import Cluster
from e2e.harness.shell import CommandError

try:
    match sys.argv[1:]:
        case ["kubectl" | "helm" | "numapin" as program, *arguments]:
            print(getattr(Cluster(), program)(*arguments), end="")
        case ["node", script]:
            print(Cluster().node.sh(script), end="")
        case ["stop"]:
            Cluster().stop()
        case _:
            sys.exit("usage: python -m e2e kubectl|helm|numapin ARGUMENT... | node SCRIPT | stop")
except (CommandError, ValueError) as error:
    sys.exit(str(error))
