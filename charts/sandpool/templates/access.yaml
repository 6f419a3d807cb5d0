{{- if .Values.api.enabled }}
apiVersion: v1
kind: Service
metadata: {{- include "sandpool.namespaced" (list . "-access") | nindent 2 }}
spec:
  selector: {{- include "sandpool.selector" (list . "controller") | nindent 4 }}
  ports:
    - {name: access, port: 8443, targetPort: access}
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: v1alpha1.access.sandpool.dev
  labels: {{- include "sandpool.labels" (list . "controller") | nindent 4 }}
  {{- include "sandpool.trust" (list . "access") | nindent 2 }}
spec:
  group: access.sandpool.dev
  version: v1alpha1
  groupPriorityMinimum: 100
  versionPriority: 100
  # The controller or cert-manager adds the CA.
  service: {name: {{ include "sandpool.name" . }}-access, namespace: {{ .Release.Namespace | quote }}, port: 8443}
{{- end }}
