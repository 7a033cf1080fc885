apiVersion: v1
kind: ConfigMap
metadata:
  name: numapin
  namespace: {{ .Release.Namespace }}
  labels: {{- include "numapin.labels" . | nindent 4 }}
data:
  config.yaml: | {{- toYaml .Values.config | nindent 4 }}
