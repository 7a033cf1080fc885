# Talos. It enforces Pod Security, so label the namespace first.
host:
  kubeletConfig: /etc/kubernetes/kubelet.yaml
