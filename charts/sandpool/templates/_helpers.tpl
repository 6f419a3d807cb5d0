{{/* What every object's name begins with. */}}
{{- define "sandpool.name" -}}
{{ .Values.fullnameOverride | default .Release.Name }}
{{- end }}

{{- define "sandpool.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (include "sandpool.name" .) | quote }}
{{- end }}

{{/* Takes the root context and a component's name. */}}
{{- define "sandpool.selector" -}}
app.kubernetes.io/name: {{ (first .).Values.nameOverride | default "sandpool" | quote }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "sandpool.labels" -}}
{{ include "sandpool.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- with (first .).Values.commonLabels }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Takes the root context, a component's name and its values. The selector's labels win. */}}
{{- define "sandpool.podLabels" -}}
{{- $selector := include "sandpool.selector" (initial .) | fromYaml }}
{{- merge $selector ((last .).podLabels | default dict) ((first .).Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{/* Takes the root context and a component's values. */}}
{{- define "sandpool.placement" -}}
{{- $fields := pick (last .) "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- range $field, $value := set $fields "imagePullSecrets" (first .).Values.image.pullSecrets }}
{{- if $value }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the root context and a server's name. Has cert-manager say whom to trust there. */}}
{{- define "sandpool.trust" -}}
{{- if (first .).Values.certManager.enabled -}}
annotations: {cert-manager.io/inject-ca-from: {{ (first .).Release.Namespace }}/{{ include "sandpool.name" (first .) }}-{{ last . }}}
{{- end }}
{{- end }}

{{/* Takes the root context and a suffix for the name. */}}
{{- define "sandpool.metadata" -}}
name: {{ print (include "sandpool.name" (first .)) (last .) | quote }}
labels: {{- include "sandpool.labels" (list (first .) "controller") | nindent 2 }}
{{- end }}

{{- define "sandpool.namespaced" -}}
namespace: {{ (first .).Release.Namespace | quote }}
{{ include "sandpool.metadata" . }}
{{- end }}

{{- define "sandpool.container" -}}
{{- $image := .Values.image }}
{{- $digest := and $image.digest (print "@" $image.digest) | default "" -}}
image: {{ print $image.repository ":" ($image.tag | default .Chart.AppVersion) $digest | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
resources: {{- toYaml .Values.resources | nindent 2 }}
securityContext: {{ toJson .Values.securityContext }}
{{- end }}

{{- define "sandpool.hasOwnFilesUrl" -}}
{{- range .Values.controller.env }}{{ if eq .name "SANDPOOL_FILES_URL" }}true{{ end }}{{ end }}
{{- end }}

{{/* Gives "true" if the replicas may not share a node. */}}
{{- define "sandpool.mustSpread" -}}
{{- if gt (int .Values.replicas) 1 }}
{{- if dig "podAntiAffinity" "requiredDuringSchedulingIgnoredDuringExecution" "" (.Values.affinity | default dict) }}true{{ end }}
{{- range .Values.topologySpreadConstraints }}{{ if eq .whenUnsatisfiable "DoNotSchedule" }}true{{ end }}{{ end }}
{{- end }}
{{- end }}

{{/* Gives "true" if the files are on the bundled volume. An installation that has never had it does not get it unasked. */}}
{{- define "sandpool.hasBundledFiles" -}}
{{- $files := .Values.files }}
{{- if not $files.bundled }}
{{- fail "the values lack files.bundled, as they do after --reuse-values; upgrade with --reset-then-reuse-values" }}
{{- end }}
{{- if or $files.s3.url $files.volume.size $files.volume.existingClaim (include "sandpool.hasOwnFilesUrl" .) }}
{{- else if kindIs "bool" $files.bundled.enabled }}
{{- if and $files.bundled.enabled (include "sandpool.mustSpread" .) }}
{{- fail "the bundled volume needs all replicas on one node, and your affinity or spread forbids that; use files.s3 or files.volume" }}
{{- end }}
{{- if $files.bundled.enabled }}true{{ end }}
{{- else if .Values.api.enabled }}
{{- $claim := lookup "v1" "PersistentVolumeClaim" .Release.Namespace (print (include "sandpool.name" .) "-files") }}
{{- $isNew := not (lookup "apps/v1" "Deployment" .Release.Namespace (include "sandpool.name" .)) }}
{{- if or (dig "metadata" "labels" "sandpool.dev/files" "" $claim) (and $isNew (not (include "sandpool.mustSpread" .))) }}true{{ end }}
{{- end }}
{{- end }}

{{/* Gives the name of the claim that has the files, if they are on a volume. */}}
{{- define "sandpool.filesClaim" -}}
{{- if .Values.files.volume.existingClaim }}
{{- .Values.files.volume.existingClaim }}
{{- else if or .Values.files.volume.size (include "sandpool.hasBundledFiles" .) }}
{{- include "sandpool.name" . }}-files
{{- end }}
{{- end }}
