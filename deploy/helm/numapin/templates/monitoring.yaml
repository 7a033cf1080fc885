{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: numapin
  namespace: {{ .Release.Namespace }}
  labels: {{- include "numapin.monitoringLabels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "numapin.agentLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      relabelings: # the alerts and the dashboard go by these two labels
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        - {action: replace, replacement: numapin, targetLabel: job}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: numapin
  namespace: {{ .Release.Namespace }}
  labels: {{- include "numapin.monitoringLabels" . | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: numapin-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{- merge (include "numapin.monitoringLabels" . | fromYaml) (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  numapin.json: {{ .Files.Get "files/dashboard.yaml" | fromYaml | toJson | quote }}
{{- end }}
