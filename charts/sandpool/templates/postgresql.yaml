{{- if not .Values.database.external.secretName }}
{{- $bundled := .Values.database.bundled }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-postgresql
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "sandpool.labels" (list . "postgresql") | nindent 4 }}
spec:
  selector: {{- include "sandpool.selector" (list . "postgresql") | nindent 4 }}
  ports:
    - {name: postgresql, port: 5432, targetPort: postgresql}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-postgresql
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "sandpool.labels" (list . "postgresql") | nindent 4 }}
spec:
  serviceName: {{ .Release.Name }}-postgresql
  replicas: 1
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Retain, whenScaled: Retain}
  selector:
    matchLabels: {{- include "sandpool.selector" (list . "postgresql") | nindent 6 }}
  template:
    metadata:
      # No version label: upgrading sandpool is no reason to restart its database.
      labels: {{- include "sandpool.selector" (list . "postgresql") | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgresql
          image: {{ $bundled.image | quote }}
          resources: {{- toYaml $bundled.resources | nindent 12 }}
          {{- include "sandpool.restricted" . | nindent 10 }}
          env:
            - {name: POSTGRES_USER, value: sandpool}
            - {name: POSTGRES_DB, value: sandpool}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ .Release.Name }}-postgresql, key: password}
            # A folder of its own, since the volume's root belongs to root.
            - {name: PGDATA, value: /var/lib/postgresql/data/pgdata}
          ports:
            - {name: postgresql, containerPort: 5432}
          readinessProbe:
            exec:
              command: [pg_isready, --host=127.0.0.1, --username=sandpool]
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
            - {name: socket, mountPath: /var/run/postgresql}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: socket, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: {{ $bundled.storage }}}
        {{- with $bundled.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
{{- end }}
