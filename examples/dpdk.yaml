# Isolated whole cores, hugepages and devices on one NUMA node, without throttling; or no start at all.
# The namespace must be in the configuration's isolatedNamespaces.
apiVersion: v1
kind: Pod
metadata:
  name: dpdk
  annotations:
    numapin.dev/isolated: require
    numapin.dev/whole-cores: require
    numapin.dev/single-numa-node: require
    # numapin.dev/near-device: require # once it asks for a NIC
spec:
  containers:
    - name: pmd
      image: example.com/dpdk-app # starts as: dpdk-testpmd -l "$NUMAPIN_CPUS"
      resources:
        limits: # add the NIC's resource, such as intel.com/sriov: 1
          cpu: 2
          memory: 128Mi
          hugepages-2Mi: 64Mi
          numapin.dev/isolated-cpus: 2 # keeps it Pending until a node has them
      volumeMounts:
        - {name: hugepages, mountPath: /dev/hugepages}
  volumes:
    - {name: hugepages, emptyDir: {medium: HugePages}}
