apiVersion: v1
kind: ServiceAccount
metadata: {{- include "sandpool.namespaced" (list . "") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "sandpool.metadata" (list . "-controller") | nindent 2 }}
rules:
  # Patch is for the finalizer and for trying whether a silent worker could write; delete is for ttlSecondsAfterFinished.
  - {apiGroups: [sandpool.dev], resources: [vmpools], verbs: [get, list, watch, patch]}
  - {apiGroups: [sandpool.dev], resources: [analysisjobs], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [sandpool.dev], resources: [vmpools/status, analysisjobs/status], verbs: [patch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    resourceNames: [{{ .Release.Name | quote }}]
    verbs: [get, patch]
  {{- if .Values.api.enabled }}
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], resourceNames: [v1alpha1.access.sandpool.dev], verbs: [get, patch]}
  # Kubernetes says there how to recognise its API server.
  - {apiGroups: [""], resources: [configmaps], resourceNames: [extension-apiserver-authentication], verbs: [get]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "sandpool.namespaced" (list . "-controller") | nindent 2 }}
rules:
  # A pool may name any Secret here, and RBAC cannot limit create by name.
  - {apiGroups: [""], resources: [secrets], verbs: [get, create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ .Release.Name }}-webhook-tls, {{ .Release.Name }}-access-tls], verbs: [update]}
{{- range $kind, $metadata := dict "ClusterRole" "sandpool.metadata" "Role" "sandpool.namespaced" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- include $metadata (list $ "-controller") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $.Release.Name }}-controller}
subjects:
  - {kind: ServiceAccount, name: {{ $.Release.Name | quote }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
