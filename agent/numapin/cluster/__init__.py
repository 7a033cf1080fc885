"""Read-only advice across the nodes of a cluster."""
