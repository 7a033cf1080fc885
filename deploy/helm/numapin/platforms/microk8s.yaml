# MicroK8s, with classic confinement.
host:
  kubeletDir: /var/snap/microk8s/common/var/lib/kubelet
  kubeletConfig: ""
  kubeletFlags: /var/snap/microk8s/current/args/kubelet
  criSocket: /var/snap/microk8s/common/run/containerd.sock
