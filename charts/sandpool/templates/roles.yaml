# Roles for users. Pools are cluster-scoped, so a RoleBinding grants only the rights on jobs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "sandpool.metadata" (list . "-view") | nindent 2 }}
    rbac.authorization.k8s.io/aggregate-to-view: {{ .Values.rbac.aggregate | quote }}
rules:
  - {apiGroups: [sandpool.dev], resources: [vmpools, analysisjobs, analysisprofiles], verbs: [get, list, watch]}
  - {apiGroups: [access.sandpool.dev], resources: [leaserecords, runs, usablepools, vmpools/slots, vmpools/sizing], verbs: [get, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "sandpool.metadata" (list . "-edit") | nindent 2 }}
    rbac.authorization.k8s.io/aggregate-to-edit: {{ .Values.rbac.aggregate | quote }}
rules:
  - apiGroups: [sandpool.dev]
    resources: [vmpools, vmpools/scale, analysisjobs, analysisprofiles]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  - {apiGroups: [access.sandpool.dev], resources: [leaserecords, runs, usablepools, vmpools/slots, vmpools/sizing, vmpools/release], verbs: [get, list, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "sandpool.metadata" (list . "-worker") | nindent 2 }}
rules:
  - {apiGroups: [sandpool.dev], resources: [analysisjobs], verbs: [get, list, watch, create, patch]}
---
# Samples and evidence are in no other role.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "sandpool.metadata" (list . "-analyst") | nindent 2 }}
rules:
  - {apiGroups: [sandpool.dev], resources: [analysisjobs], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [sandpool.dev], resources: [vmpools, analysisprofiles], verbs: [get, list, watch]}
  - {apiGroups: [access.sandpool.dev], resources: [leaserecords, runs, usablepools, vmpools/slots], verbs: [get, list]}
  - {apiGroups: [access.sandpool.dev], resources: [files/proxy], verbs: [get, update]}
  - {apiGroups: [access.sandpool.dev], resources: [analysisjobs/screenshot], verbs: [get]}
---
# A console has a keyboard.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "sandpool.metadata" (list . "-console") | nindent 2 }}
rules:
  - {apiGroups: [sandpool.dev], resources: [analysisjobs], verbs: [get, list, watch]}
  - {apiGroups: [access.sandpool.dev], resources: [analysisjobs/console, analysisjobs/screenshot], verbs: [get]}
---
# It can run anything in a job's VM, and read all that is in it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "sandpool.metadata" (list . "-exec") | nindent 2 }}
rules:
  - {apiGroups: [sandpool.dev], resources: [analysisjobs], verbs: [get, list]}
  - {apiGroups: [access.sandpool.dev], resources: [analysisjobs/exec], verbs: [create]}
---
# It destroys evidence, and deletes the jobs that made it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "sandpool.metadata" (list . "-erase") | nindent 2 }}
rules:
  - {apiGroups: [access.sandpool.dev], resources: [erasures], verbs: [get, create]}
