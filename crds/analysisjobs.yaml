---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: analysisjobs.sandpool.dev
spec:
  group: sandpool.dev
  names:
    categories:
    - sandpool
    kind: AnalysisJob
    plural: analysisjobs
    shortNames:
    - aj
    singular: analysisjob
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.stage
      name: Stage
      type: string
    - jsonPath: .status.vmid
      name: Vmid
      type: integer
    - jsonPath: .status.node
      name: Node
      type: string
    - jsonPath: .status.reason
      name: Reason
      type: string
    - jsonPath: .spec.priority
      name: Priority
      priority: 1
      type: integer
    - jsonPath: .spec.profile
      name: Profile
      priority: 1
      type: string
    - jsonPath: .status.analysisId
      name: Analysis
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: 'One analysis: stages that run in order, each on a fresh VM from a VmPool. Deleting the job ends its leases.'
        properties:
          spec:
            description: What to run. Only `priority` and `ttlSecondsAfterFinished` can be changed.
            properties:
              analysisId:
                description: 'A UUID that names the analysis; default: the object''s uid. A later job with the same id and attempt takes no VM and shows the recorded outcome.'
                maxLength: 36
                nullable: true
                pattern: ^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$
                type: string
              attempt:
                default: 1
                description: Raise this, in a new job, to run an `analysisId` again on purpose.
                format: int32
                maximum: 2147483647.0
                minimum: 1.0
                type: integer
                x-kubernetes-validations:
                - message: attempt is immutable; create another job
                  rule: self == oldSelf
              backoffLimit:
                default: 3
                description: How many further VMs a stage tries when one fails before hand-over.
                format: int32
                maximum: 1000.0
                minimum: 0.0
                type: integer
                x-kubernetes-validations:
                - message: backoffLimit is immutable; create another job
                  rule: self == oldSelf
              priority:
                default: 0
                description: Higher is served first; among equals, the older job.
                format: int32
                maximum: 1000.0
                minimum: -1000.0
                type: integer
              profile:
                description: 'The AnalysisProfile that this was copied from. It is only a record: the job runs its own `stages`.'
                maxLength: 253
                nullable: true
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                type: string
              queueTimeoutSeconds:
                description: 'How long each stage may wait until work on its VM begins; each further try gets as long again. Default: for ever. Required if a stage has `keep`.'
                format: int32
                maximum: 2147483647.0
                minimum: 1.0
                nullable: true
                type: integer
              sample:
                description: What is analysed. A `detonate` stage gets the file, and any other by listing it in `inputs`.
                properties:
                  name:
                    description: The sample's file name.
                    maxLength: 1024
                    type: string
                  sha256:
                    description: The sample's SHA-256, in hex.
                    maxLength: 64
                    pattern: ^[0-9a-fA-F]{64}$
                    type: string
                type: object
              stages:
                description: Run in order, each on a fresh VM.
                items:
                  properties:
                    detonate:
                      description: Start the sample, at most once, and watch the guest for a fixed time. The pool needs `guest.shell`.
                      properties:
                        after:
                          description: Commands to run when the watch has ended, in order, if the guest still answers.
                          items:
                            description: A program and its arguments, which no shell interprets.
                            items:
                              maxLength: 1024
                              type: string
                            maxItems: 64
                            minItems: 1
                            type: array
                          maxItems: 8
                          type: array
                        before:
                          description: Commands to run first, in order. The sample is started only if each exits with 0.
                          items:
                            description: A program and its arguments, which no shell interprets.
                            items:
                              maxLength: 1024
                              type: string
                            maxItems: 64
                            minItems: 1
                            type: array
                          maxItems: 8
                          type: array
                        command:
                          description: 'The program and its arguments, which no shell interprets. `$(SAMPLE)` becomes the sample''s path. Default: the sample is opened as the guest''s system would open it.'
                          items:
                            maxLength: 1024
                            type: string
                          maxItems: 64
                          type: array
                        seconds:
                          description: The guest is watched for this long after the sample's start, whatever the sample does.
                          format: int32
                          maximum: 2147483647.0
                          minimum: 0.0
                          type: integer
                      required:
                      - seconds
                      type: object
                    disks:
                      description: Earlier stages whose disks the VM gets, read-only. The stage then runs even if one of those has failed.
                      items:
                        properties:
                          from:
                            description: The name of an earlier stage.
                            maxLength: 63
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                            type: string
                        required:
                        - from
                        type: object
                      maxItems: 4
                      type: array
                    exec:
                      description: Run a command through the QEMU guest agent, at most once.
                      properties:
                        command:
                          description: The program and its arguments, which no shell interprets. `$(SAMPLE)` becomes the sample's path, if that is an input. Text that is not ASCII needs a pool with `guest.shell`.
                          items:
                            maxLength: 8192
                            type: string
                          maxItems: 256
                          minItems: 1
                          type: array
                        skipRestOnExitCodes:
                          description: Exit codes that end the job as succeeded and skip the later stages. Any other code but 0 fails it.
                          items:
                            format: int64
                            type: integer
                          maxItems: 256
                          type: array
                        stdin:
                          description: Text for the command's standard input.
                          maxLength: 65536
                          type: string
                      required:
                      - command
                      type: object
                    gateway:
                      description: A second VM in the stage's private network, which plays the internet and records it.
                      properties:
                        inputs:
                          description: Files that it gets before `start`.
                          items:
                            properties:
                              from:
                                description: An output of an earlier stage, as `stage/output`. If that was optional and is missing, so is this.
                                maxLength: 127
                                pattern: ^[-a-z0-9]+/[-a-z0-9]+$
                                type: string
                              name:
                                description: Its file name in the guest. The sample's default is its own name, made safe.
                                maxLength: 64
                                pattern: ^[A-Za-z0-9_]([A-Za-z0-9._-]*[A-Za-z0-9_-])?$
                                type: string
                              sample:
                                description: The job's sample, which must have a `sha256` and have been uploaded.
                                type: boolean
                              sha256:
                                description: A file that has been uploaded to this namespace.
                                maxLength: 64
                                pattern: ^[0-9a-fA-F]{64}$
                                type: string
                              text:
                                description: The file's content, up to 64 KiB.
                                maxLength: 65536
                                type: string
                            type: object
                            x-kubernetes-validations:
                            - message: an input needs exactly one of sample, sha256, text and from
                              rule: '(has(self.sample) && self.sample ? 1 : 0) + (has(self.sha256) ? 1 : 0) + (has(self.text) ? 1 : 0) + (has(self.from) ? 1 : 0) == 1'
                            - message: an input other than the sample needs a name
                              rule: has(self.name) || (has(self.sample) && self.sample)
                          maxItems: 8
                          type: array
                        outputs:
                          default:
                          - name: pcap
                            path: capture.pcap
                          - name: network
                            path: network.json
                          description: Files to read from it after `stop`. They become outputs of the stage.
                          items:
                            properties:
                              archive:
                                description: The path is a folder, to be packed as a tar archive.
                                type: boolean
                              maxBytes:
                                description: 'A longer file is cut, and marked as `truncated`. Default: 64 MiB. The store''s own limit also applies.'
                                format: int64
                                minimum: 1.0
                                type: integer
                              name:
                                description: A DNS label, unique within the stage. `stdout`, `stderr` and `screenshots` are taken.
                                maxLength: 63
                                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                                type: string
                              optional:
                                description: The stage does not fail for want of it.
                                type: boolean
                              path:
                                description: 'Where it is in the guest: absolute, or relative to the pool''s `guest.workDir`. A pattern, with `*`, `?` or `[…]`, gives a tar archive of what matches.'
                                maxLength: 1024
                                minLength: 1
                                type: string
                            required:
                            - name
                            - path
                            type: object
                          maxItems: 4
                          type: array
                        pool:
                          description: The VmPool to lease it from. That needs `guest.shell`, and the same private bridge as the stage's own pool.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                        start:
                          default:
                          - sandpool-gateway
                          - start
                          description: The command that makes it ready. The stage begins only once that has exited with 0.
                          items:
                            maxLength: 1024
                            type: string
                          maxItems: 64
                          minItems: 1
                          type: array
                        stop:
                          default:
                          - sandpool-gateway
                          - stop
                          description: The command that finishes its outputs. If that fails, they are marked as incomplete.
                          items:
                            maxLength: 1024
                            type: string
                          maxItems: 64
                          minItems: 1
                          type: array
                      required:
                      - pool
                      type: object
                    hold:
                      description: Keep the VM after the stage, unplugged and paused, if its pool allows that.
                      properties:
                        seconds:
                          description: For how long after the stage.
                          format: int32
                          maximum: 2592000.0
                          minimum: 1.0
                          type: integer
                        when:
                          default: Failed
                          description: '`Failed` or `Always`.'
                          enum:
                          - Failed
                          - Always
                          type: string
                      required:
                      - seconds
                      type: object
                    inputs:
                      description: Files that the VM gets on a disc labelled SANDPOOL and, if its pool has `guest.shell`, in `workDir`.
                      items:
                        properties:
                          from:
                            description: An output of an earlier stage, as `stage/output`. If that was optional and is missing, so is this.
                            maxLength: 127
                            pattern: ^[-a-z0-9]+/[-a-z0-9]+$
                            type: string
                          name:
                            description: Its file name in the guest. The sample's default is its own name, made safe.
                            maxLength: 64
                            pattern: ^[A-Za-z0-9_]([A-Za-z0-9._-]*[A-Za-z0-9_-])?$
                            type: string
                          sample:
                            description: The job's sample, which must have a `sha256` and have been uploaded.
                            type: boolean
                          sha256:
                            description: A file that has been uploaded to this namespace.
                            maxLength: 64
                            pattern: ^[0-9a-fA-F]{64}$
                            type: string
                          text:
                            description: The file's content, up to 64 KiB.
                            maxLength: 65536
                            type: string
                        type: object
                        x-kubernetes-validations:
                        - message: an input needs exactly one of sample, sha256, text and from
                          rule: '(has(self.sample) && self.sample ? 1 : 0) + (has(self.sha256) ? 1 : 0) + (has(self.text) ? 1 : 0) + (has(self.from) ? 1 : 0) == 1'
                        - message: an input other than the sample needs a name
                          rule: has(self.name) || (has(self.sample) && self.sample)
                      maxItems: 32
                      type: array
                    keep:
                      default: false
                      description: Keep this VM until the job finishes.
                      type: boolean
                    name:
                      description: A DNS label, unique within the job.
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    outputs:
                      description: Files to read from the guest when the stage ends, also if it fails.
                      items:
                        properties:
                          archive:
                            description: The path is a folder, to be packed as a tar archive.
                            type: boolean
                          maxBytes:
                            description: 'A longer file is cut, and marked as `truncated`. Default: 64 MiB. The store''s own limit also applies.'
                            format: int64
                            minimum: 1.0
                            type: integer
                          name:
                            description: A DNS label, unique within the stage. `stdout`, `stderr` and `screenshots` are taken.
                            maxLength: 63
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                            type: string
                          optional:
                            description: The stage does not fail for want of it.
                            type: boolean
                          path:
                            description: 'Where it is in the guest: absolute, or relative to the pool''s `guest.workDir`. A pattern, with `*`, `?` or `[…]`, gives a tar archive of what matches.'
                            maxLength: 1024
                            minLength: 1
                            type: string
                        required:
                        - name
                        - path
                        type: object
                      maxItems: 32
                      type: array
                    outputsTimeoutSeconds:
                      description: 'For how long the guest may be asked for them. Outages and waits for a turn do not count. Default: 300, or 20 if a `detonate` stage ends with its agent silent.'
                      format: int32
                      maximum: 86400.0
                      minimum: 1.0
                      type: integer
                    pool:
                      description: The VmPool to lease from.
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                      type: string
                    screenshots:
                      description: Keep the frames of the VM's screen that differ, at most 200 and always the last, as the output `screenshots`.
                      properties:
                        everySeconds:
                          default: 5
                          description: How often the screen is looked at.
                          format: int32
                          maximum: 86400.0
                          minimum: 1.0
                          type: integer
                      type: object
                    staleLeaseSeconds:
                      description: Shortens the pool's stale window for this worker. It never lengthens it.
                      format: int32
                      maximum: 2147483647.0
                      minimum: 2.0
                      type: integer
                    timed:
                      description: The guest does its own work, for a fixed time.
                      properties:
                        seconds:
                          description: The stage succeeds this long after hand-over.
                          format: int32
                          maximum: 2147483647.0
                          minimum: 0.0
                          type: integer
                      required:
                      - seconds
                      type: object
                    timeoutSeconds:
                      description: 'Fail the stage this long after hand-over. Default: 3600 for `exec`, otherwise never.'
                      format: int32
                      maximum: 2147483647.0
                      minimum: 1.0
                      type: integer
                    worker:
                      description: A program outside uses the VM. It heartbeats by changing the annotation `sandpool.dev/heartbeat`, and ends the stage by setting `finish.sandpool.dev/<stage>` to `succeeded`, `failed` or `skip-rest`.
                      type: object
                  required:
                  - name
                  - pool
                  type: object
                  x-kubernetes-validations:
                  - message: 'a stage needs exactly one of detonate, timed, exec and worker (write `worker: {}`, with the braces)'
                    rule: '(has(self.timed) ? 1 : 0) + (has(self.exec) ? 1 : 0) + (has(self.worker) ? 1 : 0) + (has(self.detonate) ? 1 : 0) == 1'
                maxItems: 16
                minItems: 1
                type: array
                x-kubernetes-validations:
                - message: stage names must be unique
                  rule: self.all(a, self.exists_one(b, b.name == a.name))
                - message: stages is immutable; create another job
                  rule: self == oldSelf
                - message: the stages are larger than 800 KiB; upload long texts, and name them by sha256
                  rule: 'self.map(s, (has(s.inputs) ? s.inputs.map(i, has(i.text) ? size(i.text) : 0).sum() : 0) + (has(s.outputs) ? s.outputs.map(o, size(o.path)).sum() : 0) + (has(s.exec) ? s.exec.command.map(w, size(w)).sum() + (has(s.exec.stdin) ? size(s.exec.stdin) : 0) : 0)).sum() <= 819200'
              ttlSecondsAfterFinished:
                description: 'Delete the job this long after it finished. Default: keep it. Under GitOps it applies only with an `analysisId`, since the job would be made and run again.'
                format: int32
                maximum: 2147483647.0
                minimum: 0.0
                nullable: true
                type: integer
            required:
            - stages
            type: object
            x-kubernetes-validations:
            - fieldPath: .queueTimeoutSeconds
              message: required when a stage has keep, since jobs that hold one VM and wait for another can block each other
              rule: has(self.queueTimeoutSeconds) || !self.stages.exists(s, s.keep)
            - fieldPath: .analysisId
              message: analysisId is immutable; create another job
              rule: has(self.analysisId) == has(oldSelf.analysisId) && (!has(self.analysisId) || self.analysisId == oldSelf.analysisId)
            - fieldPath: .sample
              message: sample is immutable; create another job
              rule: has(self.sample) == has(oldSelf.sample) && (!has(self.sample) || self.sample == oldSelf.sample)
            - fieldPath: .profile
              message: profile is immutable; create another job
              rule: has(self.profile) == has(oldSelf.profile) && (!has(self.profile) || self.profile == oldSelf.profile)
            - fieldPath: .queueTimeoutSeconds
              message: queueTimeoutSeconds is immutable; create another job
              rule: has(self.queueTimeoutSeconds) == has(oldSelf.queueTimeoutSeconds) && (!has(self.queueTimeoutSeconds) || self.queueTimeoutSeconds == oldSelf.queueTimeoutSeconds)
          status:
            default:
              observedGeneration: -1
            description: 'A report on the job. Nothing in it ticks: it changes only when the job does.'
            nullable: true
            properties:
              analysisId:
                description: The id under which the database knows the analysis.
                nullable: true
                type: string
              completionTime:
                description: When the job finished.
                format: date-time
                nullable: true
                type: string
              conditions:
                description: '`VmReady`: the current stage has its VM. `Finished`: the job ended, either way. `Complete`: it succeeded. For GitOps tools, `Reconciling` until it finishes and `Stalled` if it failed.'
                items:
                  description: Condition contains details for one aspect of the current state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: lastTransitionTime is the last time the condition transitioned from one status to another. This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: message is a human readable message indicating details about the transition. This may be an empty string.
                      type: string
                    observedGeneration:
                      description: observedGeneration represents the .metadata.generation that the condition was set based upon. For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date with respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: reason contains a programmatic identifier indicating the reason for the condition's last transition. Producers of specific condition types may define expected values and meanings for this field, and whether the values are considered a guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              message:
                description: Why the job waits or failed, in plain words.
                nullable: true
                type: string
              node:
                description: The node of that VM.
                nullable: true
                type: string
              observedGeneration:
                default: -1
                description: The generation of the spec that is in force; -1 until the controller has seen the job.
                format: int64
                type: integer
              phase:
                description: '`Queued`, `Provisioning`, `Running`, `Succeeded` or `Failed`.'
                enum:
                - Queued
                - Provisioning
                - Running
                - Succeeded
                - Failed
                - Skipped
                - null
                nullable: true
                type: string
              reason:
                description: Why the job waits or failed, as one word.
                nullable: true
                type: string
              stage:
                description: The current stage. Once the job has finished, the first that failed, or else the last that ran.
                nullable: true
                type: string
              stages:
                description: One entry per stage of the spec, in order.
                items:
                  properties:
                    addresses:
                      description: What the guest reported, where the pool's readiness is `Address`.
                      items:
                        properties:
                          ip:
                            description: An IPv4 or IPv6 address.
                            type: string
                          mac:
                            description: The MAC address of its interface.
                            type: string
                        required:
                        - ip
                        - mac
                        type: object
                      type: array
                    afterMessage:
                      description: Why the commands of `detonate.after` did not all succeed.
                      nullable: true
                      type: string
                    completionTime:
                      description: When it ended.
                      format: date-time
                      nullable: true
                      type: string
                    consoles:
                      description: The last 20 consoles that were opened on its VM.
                      items:
                        properties:
                          time:
                            description: When.
                            format: date-time
                            type: string
                          user:
                            description: Who opened it, as Kubernetes knows them.
                            type: string
                        required:
                        - time
                        - user
                        type: object
                      type: array
                    exitCode:
                      description: The command's exit code.
                      format: int64
                      nullable: true
                      type: integer
                    files:
                      description: The outputs that are in the file store. `sandpool get` downloads them.
                      items:
                        description: A file from a guest that may run malware.
                        properties:
                          bytes:
                            description: Of what is stored.
                            format: int64
                            type: integer
                          incomplete:
                            description: What it lacks, or may lack, and why.
                            nullable: true
                            type: string
                          name:
                            description: The output's name.
                            type: string
                          sha256:
                            description: Of what is stored.
                            type: string
                          truncated:
                            description: It is not whole. It was cut at its limit, unless `incomplete` gives another cause.
                            type: boolean
                        required:
                        - bytes
                        - name
                        - sha256
                        - truncated
                        type: object
                      type: array
                    gatewayVmid:
                      description: The VM that was its gateway.
                      format: int32
                      nullable: true
                      type: integer
                    heldUntil:
                      description: Its VM is held, and will be destroyed at this time.
                      format: date-time
                      nullable: true
                      type: string
                    holdMessage:
                      description: Why a hold was not made, or is not as was asked for.
                      nullable: true
                      type: string
                    missingFiles:
                      description: Those that could not be had.
                      items:
                        properties:
                          message:
                            description: Why it could not be had.
                            type: string
                          name:
                            description: The output's name.
                            type: string
                        required:
                        - message
                        - name
                        type: object
                      type: array
                    name:
                      description: The stage's name.
                      type: string
                    node:
                      description: The node of that VM.
                      nullable: true
                      type: string
                    observed:
                      description: What the sample or the command, and its guest, were seen to do, in order.
                      items:
                        properties:
                          exitCode:
                            description: For `Exited`, the exit code. A POSIX shell gives 128 plus the number of a signal.
                            format: int64
                            nullable: true
                            type: integer
                          message:
                            description: What qualifies it. `Started` has a message only if the guest did not confirm the start.
                            nullable: true
                            type: string
                          time:
                            description: When it was seen, which can be some seconds after it happened.
                            format: date-time
                            type: string
                          type:
                            description: '`Started`, `Exited`, `Restarted`, `PoweredOff`, `AgentSilent` or `DiskFull`.'
                            enum:
                            - Started
                            - Exited
                            - Restarted
                            - PoweredOff
                            - AgentSilent
                            - DiskFull
                            type: string
                        required:
                        - time
                        - type
                        type: object
                      type: array
                    output:
                      description: What the command printed. It comes from a guest that may run malware.
                      nullable: true
                      properties:
                        stderr:
                          description: The last 4 KiB of standard error, as UTF-8.
                          type: string
                        stdout:
                          description: The last 4 KiB of standard output, as UTF-8.
                          type: string
                        truncated:
                          description: This may not be all that was printed.
                          type: boolean
                      required:
                      - stderr
                      - stdout
                      - truncated
                      type: object
                    phase:
                      description: As the job's phase, or `Skipped`. Absent until the job reaches the stage.
                      enum:
                      - Queued
                      - Provisioning
                      - Running
                      - Succeeded
                      - Failed
                      - Skipped
                      - null
                      nullable: true
                      type: string
                    provisioning:
                      description: How that VM came to be. For a warm one, this was before the stage.
                      nullable: true
                      properties:
                        bootTime:
                          description: When it had started.
                          format: date-time
                          type: string
                        cloneTime:
                          description: When the clone began.
                          format: date-time
                          type: string
                        powerOnTime:
                          description: When the clone had ended, and the VM was to be started.
                          format: date-time
                          type: string
                        readyTime:
                          description: When it met the pool's `readiness`.
                          format: date-time
                          type: string
                      required:
                      - bootTime
                      - cloneTime
                      - powerOnTime
                      - readyTime
                      type: object
                    queueTime:
                      description: When the stage began to wait.
                      format: date-time
                      nullable: true
                      type: string
                    reason:
                      description: Why the stage waits or failed.
                      nullable: true
                      type: string
                    replayed:
                      description: 'The stage took no VM: this is the record of an earlier job with the same analysisId and attempt.'
                      type: boolean
                    signal:
                      description: The signal, or Windows exception code, that ended the command.
                      format: int64
                      nullable: true
                      type: integer
                    staleLeaseSeconds:
                      description: The stale window of a worker's lease.
                      format: int32
                      nullable: true
                      type: integer
                    startTime:
                      description: When its VM was handed over.
                      format: date-time
                      nullable: true
                      type: string
                    stopped:
                      description: Its VM is stopped, and stays leased for a later stage's `disks` or for a hold.
                      type: boolean
                    template:
                      description: What that VM was cloned from.
                      nullable: true
                      properties:
                        fingerprint:
                          description: A hash of its config, without its notes and tags. It changes when the template is rebuilt or reconfigured.
                          type: string
                        vmid:
                          description: The template's vmid.
                          format: int32
                          type: integer
                      required:
                      - fingerprint
                      - vmid
                      type: object
                    vlan:
                      description: The tag of its private network.
                      format: int32
                      nullable: true
                      type: integer
                    vmid:
                      description: The VM that was handed over. Once its lease has ended, the vmid serves others.
                      format: int32
                      nullable: true
                      type: integer
                  required:
                  - name
                  type: object
                type: array
              startTime:
                description: When the first stage was queued.
                format: date-time
                nullable: true
                type: string
              ttlMessage:
                description: Why `ttlSecondsAfterFinished` is not applied.
                nullable: true
                type: string
              vmid:
                description: The current stage's VM, from hand-over until the stage ends.
                format: int32
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: AnalysisJob
        type: object
    selectableFields:
    - jsonPath: .spec.sample.sha256
    - jsonPath: .spec.profile
    served: true
    storage: true
    subresources:
      status: {}
