{{/* Takes the root context and a component's name. */}}
{{- define "sandpool.selector" -}}
app.kubernetes.io/name: sandpool
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "sandpool.labels" -}}
{{ include "sandpool.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* Takes the root context and a suffix for the name. */}}
{{- define "sandpool.metadata" -}}
name: {{ print (first .).Release.Name (last .) | quote }}
labels: {{- include "sandpool.labels" (list (first .) "controller") | nindent 2 }}
{{- end }}

{{- define "sandpool.namespaced" -}}
namespace: {{ (first .).Release.Namespace | quote }}
{{ include "sandpool.metadata" . }}
{{- end }}

{{- define "sandpool.restricted" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "sandpool.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
resources: {{- toYaml .Values.resources | nindent 2 }}
{{ include "sandpool.restricted" . }}
{{- end }}
