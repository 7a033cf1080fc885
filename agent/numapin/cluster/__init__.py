"""The one view of a cluster's pods and nodes, and the dry runs, rankings and eviction plans that are made from it."""
