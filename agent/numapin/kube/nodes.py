"""Where Node objects are."""

NODES = "/api/v1/nodes"
