{{- if .Values.requiredPlugins.namespaces -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: numapin-required-plugin
  labels: {{- include "numapin.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods]
  variables:
    - name: key
      expression: '"required-plugins.noderesource.dev"'
    - name: annotations
      expression: object.metadata.?annotations.orValue({})
  validations:
    # The key's /pod and /container.<name> forms replace the bare one, so they must list numapin too.
    - expression: >-
        variables.key in variables.annotations &&
        variables.annotations.all(key, key.split("/")[0] != variables.key ||
          "numapin" in variables.annotations[key].findAll("[A-Za-z0-9_.+-]+"))
      message: >-
        pods in this namespace must never start unpinned; add the annotation
        required-plugins.noderesource.dev: '["numapin"]'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: numapin-required-plugin
  labels: {{- include "numapin.labels" . | nindent 4 }}
spec:
  policyName: numapin-required-plugin
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: In
          values: {{ toJson .Values.requiredPlugins.namespaces }}
        - key: kubernetes.io/metadata.name # the agent cannot wait for itself
          operator: NotIn
          values: [{{ quote .Release.Namespace }}]
{{- end }}
