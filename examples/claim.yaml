# Each replica gets 2 CPUs of its own, in whole cores:
#   numapin simulate --example-machine examples/claim.yaml
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-core
spec:
  spec:
    devices:
      requests:
        - name: cpus
          exactly:
            deviceClassName: cpu.numapin.dev
            capacity:
              requests: {cpu: 2}
      config:
        - opaque:
            driver: cpu.numapin.dev
            parameters: {wholeCores: require}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  replicas: 2
  selector:
    matchLabels: {app: worker}
  template:
    metadata:
      labels: {app: worker}
    spec:
      resourceClaims:
        - {name: cpus, resourceClaimTemplateName: one-core}
      containers:
        - name: worker
          image: busybox
          command: [sh, -c, 'echo "running on $NUMAPIN_CPUS"; exec sleep infinity']
          resources:
            claims: [{name: cpus}]
            requests: {cpu: 2} # the scheduler does not count a claim against the node's CPUs
