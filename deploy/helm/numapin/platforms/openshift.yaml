# OpenShift and OKD.
openShift: true
host:
  kubeletConfig: /etc/kubernetes/kubelet.conf
  kubeletConfigDir: /etc/openshift/kubelet.conf.d
  criSocket: /run/crio/crio.sock
