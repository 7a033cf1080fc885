"""`numapin scheduler`: an extender for kube-scheduler, its webhook, and the waking and evicting of pods."""
