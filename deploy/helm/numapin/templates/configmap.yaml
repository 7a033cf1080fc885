apiVersion: v1
kind: ConfigMap
metadata:
  name: numapin
  namespace: {{ .Release.Namespace }}
  labels: {{- include "numapin.labels" . | nindent 4 }}
data:
  config.yaml: | {{- include "numapin.config" . | nindent 4 }}
