{{- $existing := lookup "v1" "Secret" .Release.Namespace "numapin-release-token" -}}
# An agent releases its node through the pod's loopback port only for a caller that shows this token.
apiVersion: v1
kind: Secret
metadata:
  name: numapin-release-token
  namespace: {{ .Release.Namespace }}
  labels: {{- include "numapin.labels" . | nindent 4 }}
data:
  token: {{ ($existing.data).token | default (randAlphaNum 32 | b64enc) | quote }}
