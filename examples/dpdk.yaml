# Isolated whole cores, hugepages and a NIC on one NUMA node, or no start at all. See docs/walkthroughs/dpdk.md.
apiVersion: v1
kind: Pod
metadata:
  name: dpdk
  annotations:
    numapin.dev/isolated: require # its namespace must be in isolatedNamespaces
    numapin.dev/whole-cores: require
    numapin.dev/single-numa-node: require
    numapin.dev/near-device: require
spec:
  containers:
    - name: pmd
      image: example.com/dpdk-app # starts as: dpdk-testpmd -l "$NUMAPIN_CPUS"
      resources:
        limits:
          cpu: 2
          memory: 128Mi
          hugepages-2Mi: 64Mi
          intel.com/sriov_dpdk: 1 # a VF, under the name that your device plugin gives it
          numapin.dev/isolated-cpus: 2 # keeps the pod Pending until a node has them
      volumeMounts:
        - {name: hugepages, mountPath: /dev/hugepages}
  volumes:
    - {name: hugepages, emptyDir: {medium: HugePages}}
