# EKS with Amazon Linux 2023.
host:
  kubeletConfig: /etc/kubernetes/kubelet/config.json
  kubeletConfigDir: /etc/kubernetes/kubelet/config.json.d
