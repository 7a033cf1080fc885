# GKE Standard. Autopilot admits no such agent.
host:
  kubeletConfig: /home/kubernetes/kubelet-config.yaml
