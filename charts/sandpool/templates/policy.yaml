# A job can print its inputs. So only someone who may read a namespace's files may name one in a job,
# or in a profile, which becomes the job of whoever submits a file next.
# A stage that detonates has the sample as an input without saying so.
# With an analysisId, an earlier stage may be a replay, whose outputs are stored files too.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- include "sandpool.metadata" (list . "-stored-files") | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # A job's stages and sample cannot be changed later.
      - {apiGroups: [sandpool.dev], apiVersions: ["*"], resources: [analysisjobs], operations: [CREATE]}
      - {apiGroups: [sandpool.dev], apiVersions: ["*"], resources: [analysisprofiles], operations: [CREATE, UPDATE]}
  matchConditions:
    - {name: spec-changed, expression: "request.operation == 'CREATE' || object.spec != oldObject.spec"}
  validations:
    - expression: >-
        !object.spec.stages.exists(s, has(s.detonate)
          || ((has(s.inputs) ? s.inputs : []) + (has(s.gateway) && has(s.gateway.inputs) ? s.gateway.inputs : [])).exists(i,
            has(i.sha256) || (has(i.sample) && i.sample) || (has(i.from) && has(object.spec.analysisId))))
        || authorizer.group('access.sandpool.dev').resource('files').subresource('proxy')
          .namespace(request.namespace).check('get').allowed()
      reason: Forbidden
      message: >-
        this job or profile has a stored file as an input, and you may not read the files of its namespace;
        ask for the role {{ include "sandpool.name" . }}-analyst there
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- include "sandpool.metadata" (list . "-stored-files") | nindent 2 }}
    sandpool.dev/policy: stored-files
spec:
  policyName: {{ include "sandpool.name" . }}-stored-files
  validationActions: [Deny]
---
# A job's status repeats these annotations, to say who stopped or cancelled it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- include "sandpool.metadata" (list . "-authors") | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [sandpool.dev], apiVersions: ["*"], resources: [analysisjobs], operations: [UPDATE]}
  validations:
    - expression: >-
        ['sandpool.dev/stopped-by', 'sandpool.dev/released-by'].all(key,
          object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key]
          || object.metadata.?annotations[?key].orValue(request.userInfo.username) == request.userInfo.username)
      reason: Forbidden
      message: sandpool.dev/stopped-by and sandpool.dev/released-by can only be set to your own user name
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- include "sandpool.metadata" (list . "-authors") | nindent 2 }}
spec:
  policyName: {{ include "sandpool.name" . }}-authors
  validationActions: [Deny]
