{{- if .Values.admissionPolicy.enabled -}}
# RBAC cannot tell one node's agent from another's. A pod's token names its node, and this policy can read that.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: numapin-own-node
  labels: {{- include "numapin.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: ["", resource.k8s.io, topology.node.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [events, nodes, nodes/status, noderesourcetopologies, resourceclaims/status, resourceslices]
  matchConditions:
    - name: is-agent
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:numapin"
  variables:
    - name: node
      expression: request.userInfo.?extra["authentication.kubernetes.io/node-name"][0].orValue("")
    - name: resource
      expression: request.resource.resource
    - name: drivers
      expression: {{ include "numapin.drivers" . | squote }}
    # The object after and before the write. A create or a delete has only one of them.
    - name: versions
      expression: "[dyn(object), dyn(oldObject)].filter(version, version != null)"
    # Each version with what the agent may change left out. These must be equal.
    - name: restOfNode
      expression: >-
        variables.versions.map(node, [
          dyn(node.metadata.transformMap(key, value, !(key in ["annotations", "managedFields"]), value)),
          dyn(node.?spec.orValue({}).transformMap(key, value, key != "taints", value)),
          dyn(node.?spec.?taints.orValue([]).filter(taint, taint.key != "numapin.dev/not-ready")),
          dyn(node.status.transformMap(key, value, !(key in ["capacity", "allocatable"]), value)),
          dyn([node.metadata.?annotations, node.status.?capacity, node.status.?allocatable].map(entries,
            entries.orValue({}).transformMap(key, value, !key.startsWith("numapin.dev/"), value)))
        ])
    - name: restOfClaim
      expression: >-
        variables.versions.map(claim, [
          dyn(claim.status.transformMap(key, value, key != "devices", value)),
          dyn(claim.status.?devices.orValue([]).filter(device,
            !(device.driver in variables.drivers && device.pool == variables.node)))
        ])
  validations:
    - expression: variables.node != ""
      message: the agent's token must be bound to a pod on a node
      reason: Forbidden
    - expression: >-
        !(variables.resource in ["nodes", "noderesourcetopologies"]) ||
        variables.versions.all(version, version.metadata.name == variables.node)
      messageExpression: '"the agent of " + variables.node + " may write only the objects of its own node"'
      reason: Forbidden
    - expression: variables.resource != "nodes" || variables.restOfNode[0] == variables.restOfNode[1]
      message: the agent may change only the numapin.dev resources, annotations and taint of its node
      reason: Forbidden
    - expression: >-
        variables.resource != "nodes" ||
        variables.versions[0].?spec.?taints.orValue([]).all(taint, taint in variables.versions[1].?spec.?taints.orValue([]))
      message: the agent may add no taint
      reason: Forbidden
    # It may also delete a slice that it wrote for a driver that it no longer serves.
    - expression: >-
        variables.resource != "resourceslices" ||
        variables.versions.all(slice,
          slice.spec.?nodeName.orValue("") == variables.node && slice.spec.pool.name == variables.node &&
          (slice.spec.driver in variables.drivers ||
            request.operation == "DELETE" && slice.metadata.?annotations["numapin.dev/write-sequence"].hasValue()))
      messageExpression: '"the agent of " + variables.node + " may write only the CPU slices of its own node"'
      reason: Forbidden
    - expression: variables.resource != "resourceclaims" || variables.restOfClaim[0] == variables.restOfClaim[1]
      message: the agent may change only the status of its own node's CPU devices in a claim
      reason: Forbidden
    - expression: >-
        variables.resource != "events" ||
        variables.versions.all(event, event.?source.host.orValue("") == variables.node &&
          event.?reportingInstance.orValue("") == variables.node && event.?reportingComponent.orValue("") == "numapin")
      message: the agent's events must name numapin and its own node as their source
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: numapin-own-node
  labels: {{- include "numapin.labels" . | nindent 4 }}
spec:
  policyName: numapin-own-node
  validationActions: [Deny]
{{- end }}
