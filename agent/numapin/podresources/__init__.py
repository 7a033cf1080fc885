"""The kubelet's PodResources API, which the agent both asks and serves."""
