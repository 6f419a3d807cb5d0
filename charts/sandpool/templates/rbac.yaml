{{- $trust := .Values.certManager.enabled | ternary "[get]" "[get, patch]" }}
{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "sandpool.serviceAccount" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "sandpool.labels" (list . "controller") | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "sandpool.metadata" (list . "-controller") | nindent 2 }}
rules:
  # Patch is for the finalizer and for trying whether a silent worker could write; delete is for ttlSecondsAfterFinished.
  - {apiGroups: [sandpool.dev], resources: [vmpools], verbs: [get, list, watch, patch]}
  - {apiGroups: [sandpool.dev], resources: [analysisjobs], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [sandpool.dev], resources: [vmpools/status, analysisjobs/status], verbs: [patch]}
  # A file that a profile names is kept.
  - {apiGroups: [sandpool.dev], resources: [analysisprofiles], verbs: [list]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    resourceNames: [{{ include "sandpool.name" . | quote }}]
    verbs: {{ $trust }}
  {{- if .Values.api.enabled }}
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], resourceNames: [v1alpha1.access.sandpool.dev], verbs: {{ $trust }}}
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
  {{- if not .Values.certManager.enabled }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ include "sandpool.name" . }}-webhook-tls, {{ include "sandpool.name" . }}-access-tls], verbs: [update]}
  {{- end }}
{{- range $kind, $metadata := dict "ClusterRole" "sandpool.metadata" "Role" "sandpool.namespaced" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- include $metadata (list $ "-controller") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ include "sandpool.name" $ }}-controller}
subjects:
  - {kind: ServiceAccount, name: {{ include "sandpool.serviceAccount" $ }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
