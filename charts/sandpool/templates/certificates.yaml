{{- if .Values.certManager.enabled }}
{{- $name := include "sandpool.name" . }}
{{- $issuer := .Values.certManager.issuerRef }}
{{- if not $issuer }}
{{- /* A CA that outlasts the certificates, so that renewing one fails no request. */}}
{{- $issuer = dict "name" (print $name "-ca") }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "sandpool.namespaced" (list . "-self-signed") | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "sandpool.namespaced" (list . "-ca") | nindent 2 }}
spec:
  isCA: true
  commonName: sandpool CA
  duration: 87600h
  secretName: {{ $name }}-ca
  issuerRef: {name: {{ $name }}-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "sandpool.namespaced" (list . "-ca") | nindent 2 }}
spec:
  ca: {secretName: {{ $name }}-ca}
{{- end }}
{{- $services := dict "webhook" $name }}
{{- if .Values.api.enabled }}
{{- $_ := set $services "access" (print $name "-access") }}
{{- end }}
{{- range $server, $service := $services }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "sandpool.namespaced" (list $ (print "-" $server)) | nindent 2 }}
spec:
  dnsNames: [{{ $service }}.{{ $.Release.Namespace }}.svc]
  secretName: {{ $name }}-{{ $server }}-tls
  issuerRef: {{ toJson $issuer }}
{{- end }}
{{- end }}
