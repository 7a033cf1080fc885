# RKE2, with its default data directory.
host:
  kubeletConfig: ""
  kubeletConfigDir: /var/lib/rancher/rke2/agent/etc/kubelet.conf.d
  criSocket: /run/k3s/containerd/containerd.sock
