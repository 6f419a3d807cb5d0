---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: analysisprofiles.sandpool.dev
spec:
  group: sandpool.dev
  names:
    categories:
    - sandpool
    kind: AnalysisProfile
    plural: analysisprofiles
    shortNames:
    - ap
    singular: analysisprofile
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.description
      name: Description
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A way to analyse files. Clients copy it into an AnalysisJob. The files that it names stay in the store.
        properties:
          spec:
            description: A job's spec without its identity and its sample.
            properties:
              backoffLimit:
                description: As in an AnalysisJob.
                format: int32
                maximum: 1000.0
                minimum: 0.0
                nullable: true
                type: integer
              description:
                description: What it is for.
                maxLength: 1024
                nullable: true
                type: string
              priority:
                description: As in an AnalysisJob.
                format: int32
                maximum: 1000.0
                minimum: -1000.0
                nullable: true
                type: integer
              queueTimeoutSeconds:
                description: As in an AnalysisJob.
                format: int32
                maximum: 2147483647.0
                minimum: 1.0
                nullable: true
                type: integer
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
              ttlSecondsAfterFinished:
                description: As in an AnalysisJob.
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
        required:
        - spec
        title: AnalysisProfile
        type: object
    served: true
    storage: true
