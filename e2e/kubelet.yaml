kind: KubeletConfiguration
apiVersion: kubelet.config.k8s.io/v1beta1
cpuManagerPolicy: none
reservedSystemCPUs: "0-1"
staticPodPath: /etc/kubernetes/manifests
cgroupDriver: systemd
clusterDNS: [10.200.0.10] # nothing answers there, but without one every pod gets a warning
# Only the control plane shares a network with this node.
authorization:
  mode: AlwaysAllow
authentication:
  webhook:
    enabled: false
  anonymous:
    enabled: true
# There is no registry to fetch a collected image from again.
imageGCHighThresholdPercent: 100
makeIPTablesUtilChains: false
runtimeRequestTimeout: 4m
