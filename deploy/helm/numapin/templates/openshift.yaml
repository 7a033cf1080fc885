{{- if include "numapin.onOpenShift" . -}}
# Of OpenShift's own security context constraints, only this one admits host paths with an SELinux type.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: numapin-scc
  namespace: {{ .Release.Namespace }}
  labels: {{- include "numapin.labels" . | nindent 4 }}
rules:
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: numapin-scc
  namespace: {{ .Release.Namespace }}
  labels: {{- include "numapin.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: numapin-scc}
subjects:
  - {kind: ServiceAccount, name: numapin, namespace: {{ quote .Release.Namespace }}}
  - {kind: ServiceAccount, name: numapin-guard, namespace: {{ quote .Release.Namespace }}}
---
# So that the namespace's default account need not be given the constraint.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: numapin-guard
  namespace: {{ .Release.Namespace }}
  labels: {{- include "numapin.labels" . | nindent 4 }}
{{- end }}
