{{- /*
Installs the CRD only into a cluster that has none. It is a hook so that it never belongs to the release: no upgrade,
rollback or uninstall then deletes it, and with it every exporter's objects.
*/ -}}
{{- $served := .Capabilities.APIVersions -}}
{{- if not (or ($served.Has "topology.node.k8s.io/v1alpha2") ($served.Has "topology.node.k8s.io/v1alpha1")) -}}
{{- $crd := .Files.Get "files/noderesourcetopologies.yaml" | fromYaml -}}
{{- $_ := set $crd.metadata.annotations "helm.sh/hook" "pre-install,pre-upgrade" -}}
{{- $_ := set $crd.metadata.annotations "helm.sh/hook-delete-policy" "hook-failed" -}}
{{ toYaml $crd }}
{{- end }}
