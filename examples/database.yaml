# Two replicas with CPUs of their own and local memory. See docs/walkthroughs/database.md.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: db
spec:
  replicas: 2
  selector:
    matchLabels: {app: db}
  template:
    metadata:
      labels: {app: db}
      annotations:
        numapin.dev/single-numa-node: require
        numapin.dev/apart: db # replicas on one machine take different NUMA nodes
    spec:
      containers:
        - name: postgres # add a password and a volume before real use
          image: postgres
          env:
            - {name: POSTGRES_HOST_AUTH_METHOD, value: trust}
          args: [-c, listen_addresses=localhost]
          resources:
            limits: {cpu: 2, memory: 8Gi}
        - name: exporter
          image: prometheuscommunity/postgres-exporter
          env:
            - {name: DATA_SOURCE_NAME, value: "postgresql://postgres@localhost/?sslmode=disable"}
          resources:
            limits: {cpu: 100m, memory: 64Mi} # without limits here, the pod would not be Guaranteed
