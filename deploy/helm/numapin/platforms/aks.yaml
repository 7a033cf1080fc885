# AKS. A node pool with a custom kubelet configuration also has /etc/default/kubeletconfig.json, for kubeletConfig.
host:
  kubeletConfig: ""
  kubeletFlags: /etc/default/kubelet
