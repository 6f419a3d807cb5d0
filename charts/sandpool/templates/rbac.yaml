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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "sandpool.namespaced" (list . "-controller") | nindent 2 }}
rules:
  # A pool may name any Secret here, and RBAC cannot limit create by name.
  - {apiGroups: [""], resources: [secrets], verbs: [get, create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ .Release.Name }}-webhook-tls], verbs: [update]}
{{- range $kind, $metadata := dict "ClusterRole" "sandpool.metadata" "Role" "sandpool.namespaced" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- include $metadata (list $ "-controller") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $.Release.Name }}-controller}
subjects:
  - {kind: ServiceAccount, name: {{ $.Release.Name | quote }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
---
# The next three are for users. Pools are cluster-scoped, so a RoleBinding grants only the rights on jobs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "sandpool.metadata" (list . "-view") | nindent 2 }}
    rbac.authorization.k8s.io/aggregate-to-view: {{ .Values.rbac.aggregate | quote }}
rules:
  - {apiGroups: [sandpool.dev], resources: [vmpools, analysisjobs], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "sandpool.metadata" (list . "-edit") | nindent 2 }}
    rbac.authorization.k8s.io/aggregate-to-edit: {{ .Values.rbac.aggregate | quote }}
rules:
  - apiGroups: [sandpool.dev]
    resources: [vmpools, vmpools/scale, analysisjobs]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "sandpool.metadata" (list . "-worker") | nindent 2 }}
rules:
  - {apiGroups: [sandpool.dev], resources: [analysisjobs], verbs: [get, list, watch, create, patch]}
