apiVersion: v1
kind: ServiceAccount
metadata:
  name: numapin
  namespace: {{ .Release.Namespace }}
  labels: {{- include "numapin.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: numapin
  labels: {{- include "numapin.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [nodes, nodes/status] # the Node itself only to remove the startup taint
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [topology.node.k8s.io]
    resources: [noderesourcetopologies]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/status]
    verbs: [patch, update]
  # From Kubernetes 1.36, writing a claim's device status takes this too.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/driver]
    resourceNames: {{ include "numapin.drivers" . }}
    verbs: ["associated-node:patch", "associated-node:update"]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: numapin
  labels: {{- include "numapin.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: numapin}
subjects:
  - {kind: ServiceAccount, name: numapin, namespace: {{ quote .Release.Namespace }}}
---
# What the command line needs to reach the agents. Bind it to your operators.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: numapin-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "numapin.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/portforward]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [numapin-release-token]
    verbs: [get]
