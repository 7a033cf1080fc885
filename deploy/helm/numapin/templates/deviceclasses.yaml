apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: cpu.numapin.dev
  labels: {{- include "numapin.labels" . | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == "cpu.numapin.dev" && !device.attributes["cpu.numapin.dev"].isolated
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: isolated-cpu.numapin.dev
  labels: {{- include "numapin.labels" . | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == "cpu.numapin.dev" && device.attributes["cpu.numapin.dev"].isolated
{{- if include "numapin.servesDraCpu" . }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: dra.cpu
  labels: {{- include "numapin.labels" . | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == "dra.cpu"
{{- end }}
---
# Nodes offer its devices under dra.extendedResource. Without the gate DRAExtendedResource, the server drops the name.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: any-cpu.numapin.dev
  labels: {{- include "numapin.labels" . | nindent 4 }}
spec:
  extendedResourceName: numapin.dev/cpus
  selectors:
    - cel:
        expression: device.driver == "any-cpu.numapin.dev"
