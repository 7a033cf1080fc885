"""An extender for kube-scheduler, which asks each node's own policy where a pod would run best."""
