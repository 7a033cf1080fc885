{{- $classes := list .Values.priorityClassName (and .Values.scheduler.enabled .Values.scheduler.priorityClassName) -}}
{{- $critical := or (has "system-node-critical" $classes) (has "system-cluster-critical" $classes) -}}
{{- if and $critical (ne .Release.Namespace "kube-system") .Values.priorityQuota.enabled -}}
# Outside kube-system, GKE admits a pod of a system priority class only if a quota names that class. This limits nothing.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: numapin-critical-pods
  namespace: {{ .Release.Namespace }}
  labels: {{- include "numapin.labels" . | nindent 4 }}
spec:
  hard:
    pods: 1M
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end }}
