"""The cluster's side: what the node publishes."""
