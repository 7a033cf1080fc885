# k3s, with its default data directory.
host:
  kubeletConfig: ""
  kubeletConfigDir: /var/lib/rancher/k3s/agent/etc/kubelet.conf.d
  criSocket: /run/k3s/containerd/containerd.sock
