"""numapin beside other NRI plugins, all driven by upstream's client. docs/performance.md explains the method."""
