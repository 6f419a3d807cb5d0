{{- if not .Values.database.external.secretName }}
{{- $bundled := .Values.database.bundled }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "sandpool.name" . }}-postgresql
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
  name: {{ include "sandpool.name" . }}-postgresql
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "sandpool.labels" (list . "postgresql") | nindent 4 }}
spec:
  serviceName: {{ include "sandpool.name" . }}-postgresql
  replicas: 1
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Retain, whenScaled: Retain}
  selector:
    matchLabels: {{- include "sandpool.selector" (list . "postgresql") | nindent 6 }}
  template:
    metadata:
      # No version label: upgrading sandpool is no reason to restart its database.
      labels: {{- include "sandpool.podLabels" (list . "postgresql" $bundled) | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      {{- include "sandpool.placement" (list . $bundled) | indent 6 }}
      securityContext: {{ toJson $bundled.podSecurityContext }}
      containers:
        - name: postgresql
          image: {{ $bundled.image | quote }}
          resources: {{- toYaml $bundled.resources | nindent 12 }}
          securityContext: {{ toJson $bundled.securityContext }}
          env:
            - {name: POSTGRES_USER, value: sandpool}
            - {name: POSTGRES_DB, value: sandpool}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "sandpool.name" . }}-postgresql, key: password}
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
