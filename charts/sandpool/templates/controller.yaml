{{- $external := .Values.database.external }}
{{- $ports := .Values.controller.ports }}
{{- if ne (len (uniq (list 8080 (int $ports.webhook) (int $ports.access)))) 3 }}
{{- fail "controller.ports.webhook and controller.ports.access must differ from each other, and from 8080" }}
{{- end }}
{{- $podSecurity := deepCopy .Values.podSecurityContext }}
{{- $lowest := min $ports.webhook $ports.access }}
{{- if lt $lowest 1024 }}
{{- /* This lets a user that is not root listen there, and Pod Security allows it. */}}
{{- $sysctl := dict "name" "net.ipv4.ip_unprivileged_port_start" "value" (toString $lowest) }}
{{- $_ := set $podSecurity "sysctls" (append ($podSecurity.sysctls | default list) $sysctl) }}
{{- end }}
{{- $s3 := .Values.files.s3 }}
{{- $volume := .Values.files.volume }}
{{- $claim := include "sandpool.filesClaim" . }}
{{- $hasBundledFiles := include "sandpool.hasBundledFiles" . }}
{{- $own := dict "matchLabels" (include "sandpool.selector" (list . "controller") | fromYaml) }}
{{- $placement := pick .Values "nodeSelector" "tolerations" "affinity" "priorityClassName" | deepCopy }}
{{- if $hasBundledFiles }}
{{- /* Any storage class can give a volume to all the pods of one node. */}}
{{- $sharers := dict "matchLabels" (merge (dict "sandpool.dev/files" "bundled") $own.matchLabels) }}
{{- $together := list (dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $sharers) }}
{{- $_ := set $placement "affinity" ($placement.affinity | default dict) }}
{{- $affinity := $placement.affinity.podAffinity | default dict }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $_ = set $placement.affinity "podAffinity" (set $affinity $required (concat (get $affinity $required | default list) $together)) }}
{{- else if not $placement.affinity }}
{{- $apart := dict "weight" 100 "podAffinityTerm" (dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $own) }}
{{- $_ := set $placement "affinity" (dict "podAntiAffinity" (dict "preferredDuringSchedulingIgnoredDuringExecution" (list $apart))) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "sandpool.namespaced" (list . "") | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    {{- if and $claim (not $hasBundledFiles) (ne $volume.accessMode "ReadWriteMany") }}
    type: Recreate
    {{- else }}
    rollingUpdate: {maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels: {{- include "sandpool.selector" (list . "controller") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "sandpool.podLabels" (list . "controller" .Values) | nindent 8 }}
        app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
        app.kubernetes.io/managed-by: {{ .Release.Service }}
        {{- if $hasBundledFiles }}
        sandpool.dev/files: bundled
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "sandpool.serviceAccount" . }}
      # Links to a Service named sandpool would be SANDPOOL_* variables.
      enableServiceLinks: false
      securityContext: {{ toJson $podSecurity }}
      {{- if not $external.secretName }}
      initContainers:
        - name: database-password
          args: [database-password, --namespace, {{ .Release.Namespace | quote }}, {{ include "sandpool.name" . }}-postgresql]
          {{- include "sandpool.container" . | nindent 10 }}
      {{- end }}
      containers:
        - name: controller
          args: [controller]
          {{- include "sandpool.container" . | nindent 10 }}
          env:
            - {name: SANDPOOL_NAMESPACE, value: {{ .Release.Namespace | quote }}}
            - {name: SANDPOOL_HTTP_ADDR, value: "{{ .Values.controller.listenAddress }}:8080"}
            - {name: SANDPOOL_WEBHOOK_ADDR, value: "{{ .Values.controller.listenAddress }}:{{ $ports.webhook }}"}
            - {name: SANDPOOL_WEBHOOK_CONFIGURATION, value: {{ include "sandpool.name" . | quote }}}
            - {name: SANDPOOL_LOG_FORMAT, value: {{ .Values.controller.logFormat }}}
            - {name: SANDPOOL_LOG_LEVEL, value: {{ .Values.controller.logLevel }}}
            - {name: SANDPOOL_HISTORY_DAYS, value: {{ .Values.controller.historyDays | quote }}}
            {{- if $external.secretName }}
            - name: SANDPOOL_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: {{ $external.secretName | quote }}, key: {{ $external.secretKey | quote }}}
            {{- else }}
            - name: SANDPOOL_DATABASE_URL
              value: postgres://sandpool@{{ include "sandpool.name" . }}-postgresql.{{ .Release.Namespace }}.svc:5432/sandpool
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "sandpool.name" . }}-postgresql, key: password}
            {{- end }}
            {{- if $external.tlsSecretName }}
            {{- $_ := required "database.external.tlsSecretName needs database.external.secretName" $external.secretName }}
            - {name: PGSSLMODE, value: verify-full}
            - {name: PGSSLROOTCERT, value: /etc/sandpool/database/ca.crt}
            {{- end }}
            {{- if .Values.api.enabled }}
            - {name: SANDPOOL_API_ADDR, value: "{{ .Values.controller.listenAddress }}:{{ $ports.access }}"}
            - {name: SANDPOOL_API_SERVICE, value: v1alpha1.access.sandpool.dev}
            {{- end }}
            {{- if .Values.certManager.enabled }}
            - {name: SANDPOOL_CERTIFICATES, value: external}
            {{- end }}
            - {name: SANDPOOL_MAX_FILE_BYTES, value: {{ .Values.files.maxBytes | int64 | quote }}}
            {{- if $claim }}
            - {name: SANDPOOL_FILES_URL, value: "file:///var/lib/sandpool"}
            {{- else if $s3.url }}
            - {name: SANDPOOL_FILES_URL, value: {{ $s3.url | quote }}}
            - {name: AWS_REGION, value: {{ $s3.region | quote }}}
            {{- with $s3.endpoint }}
            - {name: AWS_ENDPOINT, value: {{ quote . }}}
            - {name: AWS_ALLOW_HTTP, value: {{ hasPrefix "http://" . | quote }}}
            {{- end }}
            {{- range $key := and $s3.secretName (list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY") | default list }}
            - name: {{ $key }}
              valueFrom:
                secretKeyRef: {name: {{ $s3.secretName | quote }}, key: {{ $key }}}
            {{- end }}
            {{- end }}
            {{- with .Values.controller.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: webhook, containerPort: {{ $ports.webhook }}}
            - {name: access, containerPort: {{ $ports.access }}}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
          lifecycle:
            # Goes on answering admission until the Service has dropped the pod.
            preStop:
              sleep: {seconds: 5}
          volumeMounts:
            # Discs are made here, and outputs wait here until their hash is known.
            - {name: tmp, mountPath: /tmp}
            {{- if $external.tlsSecretName }}
            - {name: database-tls, mountPath: /etc/sandpool/database, readOnly: true}
            {{- end }}
            {{- if $claim }}
            - {name: files, mountPath: /var/lib/sandpool}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if $external.tlsSecretName }}
        - name: database-tls
          secret: {secretName: {{ $external.tlsSecretName | quote }}}
        {{- end }}
        {{- if $claim }}
        - name: files
          persistentVolumeClaim: {claimName: {{ quote $claim }}}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
      {{- with .Values.topologySpreadConstraints }}
      topologySpreadConstraints:
        {{- range . }}
        - {{ set (deepCopy .) "labelSelector" (.labelSelector | default $own) | toJson }}
        {{- end }}
      {{- end }}
      {{- include "sandpool.placement" (list . $placement) | indent 6 }}
{{- /* Pods that must share a node can leave it only together, so a budget would block every drain. */}}
{{- if not $hasBundledFiles }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "sandpool.namespaced" (list . "") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "sandpool.selector" (list . "controller") | nindent 6 }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "sandpool.namespaced" (list . "") | nindent 2 }}
spec:
  selector: {{- include "sandpool.selector" (list . "controller") | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
    - {name: webhook, port: 9443, targetPort: webhook}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {{- include "sandpool.metadata" (list . "") | nindent 2 }}
  {{- include "sandpool.trust" (list . "webhook") | nindent 2 }}
webhooks:
  - name: vmpools.sandpool.dev
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    sideEffects: NoneOnDryRun
    timeoutSeconds: 15
    # The controller or cert-manager adds the CA here.
    clientConfig:
      service: {name: {{ include "sandpool.name" . | quote }}, namespace: {{ .Release.Namespace | quote }}, port: 9443, path: /validate/vmpool}
    rules:
      - {apiGroups: [sandpool.dev], apiVersions: [v1alpha1], resources: [vmpools], operations: [CREATE, UPDATE]}
    # So that finalizers and annotations can change while the controller is down.
    matchConditions:
      - {name: spec-changed, expression: "request.operation == 'CREATE' || object.spec != oldObject.spec"}
