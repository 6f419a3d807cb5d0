{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- $bundled := not .Values.database.external.secretName }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "sandpool.namespaced" (list . "") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "sandpool.selector" (list . "controller") | nindent 6 }}
  policyTypes: [Ingress{{ if $policy.egress }}, Egress{{ end }}]
  ingress:
    - ports: [{port: webhook}, {port: access}]
      {{- with $policy.apiServerFrom }}
      from: {{ toJson . }}
      {{- end }}
    - ports: [{port: http}]
      {{- with $policy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
  {{- if $policy.egress }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- if $bundled }}
    - ports: [{port: 5432}]
      to:
        - podSelector:
            matchLabels: {{- include "sandpool.selector" (list . "postgresql") | nindent 14 }}
    {{- end }}
    {{- range $policy.egress }}
    - {{ toJson . }}
    {{- end }}
  {{- end }}
{{- if $bundled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "sandpool.namespaced" (list . "-postgresql") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "sandpool.selector" (list . "postgresql") | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: postgresql}]
      from:
        - podSelector:
            matchLabels: {{- include "sandpool.selector" (list . "controller") | nindent 14 }}
{{- end }}
{{- end }}
