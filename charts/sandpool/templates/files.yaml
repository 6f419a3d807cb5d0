{{- $volume := .Values.files.volume }}
{{- if and .Values.files.s3.url (or $volume.size $volume.existingClaim) }}
{{- fail "set files.s3 or files.volume, not both" }}
{{- end }}
{{- if and (or $volume.size $volume.existingClaim) (gt (int .Values.replicas) 1) (ne $volume.accessMode "ReadWriteMany") }}
{{- fail "every replica needs the files, so files.volume.accessMode must be ReadWriteMany; or set replicas=1, or use files.s3" }}
{{- end }}
{{- /* Both kinds of claim have one name. So Kubernetes refuses a change of kind, which would leave the files behind. */}}
{{- if include "sandpool.hasBundledFiles" . }}
{{- $bundled := .Values.files.bundled }}
{{- $volume = dict "size" $bundled.storage "storageClassName" $bundled.storageClassName "accessMode" "ReadWriteOnce" }}
{{- end }}
{{- if and $volume.size (not $volume.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "sandpool.namespaced" (list . "-files") | nindent 2 }}
  {{- if include "sandpool.hasBundledFiles" . }}
    sandpool.dev/files: bundled
  {{- end }}
  annotations: {helm.sh/resource-policy: keep, argocd.argoproj.io/sync-options: "Delete=false,Prune=false"}
spec:
  accessModes: [{{ $volume.accessMode }}]
  resources:
    requests: {storage: {{ $volume.size }}}
  {{- with $volume.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
