# Plain pods and a claim on one node:
#   numapin simulate --example-machine --config examples/config.yaml examples/demo.yaml

# Burstable pods share whatever CPUs nobody owns.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 2
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      containers:
        - name: nginx
          image: nginx
          resources:
            requests: {cpu: 500m, memory: 256Mi}
---
# A Guaranteed pod that asks for whole CPUs owns them: whole cores of one NUMA node that has room for its memory.
apiVersion: v1
kind: Pod
metadata:
  name: cache
spec:
  containers:
    - name: valkey
      image: valkey/valkey
      resources:
        limits: {cpu: 4, memory: 8Gi}
    - name: exporter
      image: oliver006/redis_exporter
      resources:
        limits: {cpu: 100m, memory: 64Mi}
---
# A claim can name its NUMA node, and draws on the same CPUs.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: encoder-cpus
spec:
  devices:
    requests:
      - name: cpus
        exactly:
          deviceClassName: cpu.numapin.dev
          capacity:
            requests: {cpu: 2}
          selectors:
            - cel:
                expression: device.attributes["resource.kubernetes.io"].numaNode == 1
---
apiVersion: v1
kind: Pod
metadata:
  name: encoder
spec:
  resourceClaims:
    - {name: cpus, resourceClaimName: encoder-cpus}
  containers:
    - name: ffmpeg
      image: linuxserver/ffmpeg
      resources:
        claims: [{name: cpus}]
        requests: {cpu: 2}
        limits: {memory: 2Gi}
