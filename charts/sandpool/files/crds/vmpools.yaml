---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: vmpools.sandpool.dev
spec:
  group: sandpool.dev
  names:
    categories:
    - sandpool
    kind: VmPool
    plural: vmpools
    shortNames:
    - vmp
    singular: vmpool
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.guestType
      name: Guest
      type: string
    - jsonPath: .spec.vmidRange.min
      name: From
      type: integer
    - jsonPath: .spec.vmidRange.max
      name: To
      type: integer
    - jsonPath: .status.leased
      name: Leased
      type: integer
    - jsonPath: .status.free
      name: Free
      type: integer
    - jsonPath: .status.warm
      name: Warm
      type: integer
    - jsonPath: .status.queued
      name: Queued
      type: integer
    - jsonPath: .status.blocked
      name: Blocked
      type: integer
    - jsonPath: .status.conditions[?(@.type=='Ready')].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=='Ready')].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A range of Proxmox vmids. Each vmid is a slot that holds one disposable VM for one stage of one AnalysisJob at a time.
        properties:
          spec:
            description: Which vmids the pool may use, and what it clones onto them.
            properties:
              autoscale:
                description: 'Lets the number of warm VMs follow the arrivals: up at once, down slowly. `warm` is then a further floor.'
                nullable: true
                properties:
                  max:
                    description: The most that a burst brings about.
                    format: int32
                    maximum: 100000.0
                    minimum: 0.0
                    type: integer
                  min:
                    default: 0
                    description: The warm VMs of a quiet pool.
                    format: int32
                    maximum: 100000.0
                    minimum: 0.0
                    type: integer
                required:
                - max
                type: object
                x-kubernetes-validations:
                - message: min must not be greater than max; swap them
                  rule: self.min <= self.max
              guest:
                description: What sandpool may count on inside the guests.
                nullable: true
                properties:
                  discStorage:
                    description: A Proxmox storage for ISO images that nothing else uses. A stage's `inputs` travel there as a disc.
                    maxLength: 64
                    nullable: true
                    pattern: ^[A-Za-z][A-Za-z0-9._-]*[A-Za-z0-9]$
                    type: string
                  shell:
                    description: '`Posix` or `PowerShell`. With one, a small script runs each command: any text arrives intact, and a lost reply loses nothing. Default: none, and the agent runs the command itself.'
                    enum:
                    - Posix
                    - PowerShell
                    - null
                    nullable: true
                    type: string
                  user:
                    description: 'The account as which `detonate` starts a sample. On Windows it is required, and must log on by itself. Default: the guest agent''s.'
                    maxLength: 64
                    nullable: true
                    pattern: ^[A-Za-z0-9_][A-Za-z0-9._ \\-]*$
                    type: string
                  workDir:
                    description: 'Where commands run: an absolute path in ASCII, created if need be. Default: `/var/tmp/sandpool`, or `C:\sandpool` for PowerShell.'
                    maxLength: 128
                    nullable: true
                    pattern: ^(/|[A-Za-z]:\\)[ -~]*$
                    type: string
                type: object
                x-kubernetes-validations:
                - fieldPath: .workDir
                  message: workDir is where the shell works; set shell too
                  rule: '!has(self.workDir) || has(self.shell)'
                - fieldPath: .user
                  message: a script starts the sample as that user; set shell too
                  rule: '!has(self.user) || has(self.shell)'
                - fieldPath: .workDir
                  message: with the shell Posix, workDir must begin with /
                  rule: '!has(self.workDir) || !has(self.shell) || self.shell != ''Posix'' || self.workDir.startsWith(''/'')'
              guestType:
                description: What the VMs run, such as `windows` or `linux`. An analysis holds at most one lease per guest type. Immutable.
                maxLength: 63
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                type: string
                x-kubernetes-validations:
                - message: guestType is immutable; create another pool
                  rule: self == oldSelf
              holds:
                description: 'Lets jobs have their VMs held after a stage, unplugged and paused. Default: no holds.'
                nullable: true
                properties:
                  max:
                    default: 1
                    description: How many VMs may be held at once. A hold never takes the last slot.
                    format: int32
                    maximum: 100000.0
                    minimum: 1.0
                    type: integer
                  maxSeconds:
                    default: 86400
                    description: A longer hold is cut to this.
                    format: int32
                    maximum: 2592000.0
                    minimum: 1.0
                    type: integer
                type: object
              isolation:
                description: 'What a VM may be connected to. One that breaks this is never started or handed out, and is stopped if it runs. Default: no network card, and no way to the host.'
                nullable: true
                properties:
                  allow:
                    description: Keys of a VM's config to let through all the same, such as `hookscript` or `hostpci0`.
                    items:
                      maxLength: 32
                      pattern: ^[a-z][a-z_]*[0-9]*$
                      type: string
                    maxItems: 64
                    type: array
                  firewall:
                    default: false
                    description: Also demand Proxmox's firewall on each card, on the VM and on the cluster.
                    type: boolean
                  networks:
                    default: []
                    description: Shared networks, on which guests reach each other. Every card that is not private must be on one of these.
                    items:
                      properties:
                        bridge:
                          description: A bridge or an SDN vnet.
                          maxLength: 32
                          pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                          type: string
                        vlan:
                          description: 'The tag that the card must have. Default: it must have none.'
                          format: int32
                          maximum: 4094.0
                          minimum: 1.0
                          nullable: true
                          type: integer
                      required:
                      - bridge
                      type: object
                    maxItems: 32
                    type: array
                  private:
                    description: Give each VM a VLAN of its own on one bridge, where it reaches only its stage's gateway.
                    nullable: true
                    properties:
                      bridge:
                        description: A VLAN-aware bridge that only sandpool's private pools use. The template's card must be on it, with the tag 4094.
                        maxLength: 32
                        pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                        type: string
                      spansNodes:
                        default: false
                        description: The bridge is trunked between the nodes, so a stage and its gateway need not be on one node.
                        type: boolean
                      vlans:
                        default:
                          max: 4093
                          min: 2
                        description: The tags to lease. Pools may share them.
                        properties:
                          max:
                            description: The last tag.
                            format: int32
                            maximum: 4093.0
                            minimum: 2.0
                            type: integer
                          min:
                            description: The first tag.
                            format: int32
                            maximum: 4093.0
                            minimum: 2.0
                            type: integer
                        required:
                        - max
                        - min
                        type: object
                        x-kubernetes-validations:
                        - message: min must be less than max, since a stage and its gateway take a tag each
                          rule: self.min < self.max
                    required:
                    - bridge
                    type: object
                type: object
                x-kubernetes-validations:
                - fieldPath: .networks
                  message: a private bridge cannot also be a shared network; remove it from networks
                  rule: '!has(self.private) || !has(self.networks) || self.networks.all(n, n.bridge != self.private.bridge)'
              namespaceSelector:
                description: 'The namespaces whose jobs may lease from this pool. Default: all.'
                nullable: true
                properties:
                  matchExpressions:
                    description: matchExpressions is a list of label selector requirements. The requirements are ANDed.
                    items:
                      description: A label selector requirement is a selector that contains values, a key, and an operator that relates the key and values.
                      properties:
                        key:
                          description: key is the label key that the selector applies to.
                          type: string
                        operator:
                          description: operator represents a key's relationship to a set of values. Valid operators are In, NotIn, Exists and DoesNotExist.
                          type: string
                        values:
                          description: values is an array of string values. If the operator is In or NotIn, the values array must be non-empty. If the operator is Exists or DoesNotExist, the values array must be empty. This array is replaced during a strategic merge patch.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: matchLabels is a map of {key,value} pairs. A single {key,value} in the matchLabels map is equivalent to an element of matchExpressions, whose key field is "key", the operator is "In", and the values array contains only "value". The requirements are ANDed.
                    type: object
                type: object
              nodes:
                description: 'Where VMs may run. Default: the template''s node.'
                items:
                  properties:
                    name:
                      description: The node's name in Proxmox.
                      maxLength: 63
                      pattern: ^[A-Za-z0-9]([-A-Za-z0-9]*[A-Za-z0-9])?$
                      type: string
                    paused:
                      description: It gets no new VMs and loses its warm ones, as in HA maintenance. Its leases finish.
                      type: boolean
                    template:
                      description: This node's own copy of the template, for local storage. Without it, the pool's template must be on shared storage.
                      nullable: true
                      properties:
                        snapshot:
                          description: The snapshot to clone, where the source is an ordinary VM. A Proxmox template has no snapshots.
                          maxLength: 40
                          nullable: true
                          pattern: ^[A-Za-z][A-Za-z0-9_-]+$
                          type: string
                        vmid:
                          description: A Proxmox template. It must lie outside the range of every pool.
                          format: int32
                          maximum: 999999999.0
                          minimum: 100.0
                          type: integer
                      required:
                      - vmid
                      type: object
                  required:
                  - name
                  type: object
                maxItems: 64
                type: array
                x-kubernetes-validations:
                - message: node names must be unique
                  rule: self.all(a, self.exists_one(b, b.name == a.name))
              paused:
                default: false
                description: Grant no leases and keep no warm VMs. Running leases finish.
                type: boolean
              proxmox:
                default:
                  maxConcurrentOperations: 4
                  namePrefix: sandpool
                  secretRef:
                    name: proxmox
                description: How to reach Proxmox and what to call the VMs.
                properties:
                  maxConcurrentOperations:
                    default: 4
                    description: How many clones and destroys, together, the pool runs at once.
                    format: int32
                    maximum: 256.0
                    minimum: 1.0
                    type: integer
                  namePrefix:
                    default: sandpool
                    description: VMs are named `<namePrefix>-<vmid>`.
                    maxLength: 53
                    pattern: ^[A-Za-z0-9][-A-Za-z0-9]*$
                    type: string
                  resourcePool:
                    description: The Proxmox resource pool that clones join. Without one, the token must be allowed to destroy every VM.
                    maxLength: 128
                    nullable: true
                    pattern: ^[A-Za-z0-9._-]+(/[A-Za-z0-9._-]+){0,2}$
                    type: string
                  secretRef:
                    default:
                      name: proxmox
                    description: A Secret in the controller's namespace, with `url`, `tokenId`, `tokenSecret`, and optionally `ca.crt` or `insecureSkipVerify`. Immutable, but its content may change.
                    properties:
                      name:
                        description: The Secret's name.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required:
                    - name
                    type: object
                    x-kubernetes-validations:
                    - message: secretRef is immutable; edit the Secret itself, or create another pool
                      rule: self.name == oldSelf.name
                type: object
              readiness:
                default:
                  timeoutSeconds: 300
                  until: Started
                description: When a started VM can be handed over.
                properties:
                  timeoutSeconds:
                    default: 300
                    description: A VM that is not ready this long after it started is replaced, which counts against the job's `backoffLimit`.
                    format: int32
                    maximum: 86400.0
                    minimum: 1.0
                    type: integer
                  until:
                    default: Started
                    description: '`Started`: QEMU runs. `GuestAgent`: the guest agent answers. `Address`: the agent reports an IP address, which the job''s status then shows.'
                    enum:
                    - Started
                    - GuestAgent
                    - Address
                    type: string
                type: object
              reserve:
                description: The memory and storage that the pool leaves free on each node.
                nullable: true
                properties:
                  memoryMiB:
                    default: 0
                    description: No VM is made on a node that would then have less memory free.
                    format: int32
                    maximum: 2147483647.0
                    minimum: 0.0
                    type: integer
                  storagePercent:
                    default: 0
                    description: No VM is made while less than this share of the template's storage is free.
                    format: int32
                    maximum: 99.0
                    minimum: 0.0
                    type: integer
                type: object
              sharing:
                description: 'Serves the waiting namespace that has the fewest VMs per weight. Default: one queue for all, by priority and age.'
                nullable: true
                properties:
                  default:
                    description: For each namespace, as far as `namespaces` does not say otherwise.
                    nullable: true
                    properties:
                      max:
                        description: 'The most VMs that a namespace may have at once, kept and held ones included. Default: no limit.'
                        format: int32
                        maximum: 100000.0
                        minimum: 0.0
                        nullable: true
                        type: integer
                      weight:
                        description: 'Namespaces that wait get VMs in proportion to this. Default: 1.'
                        format: int32
                        maximum: 1000.0
                        minimum: 1.0
                        nullable: true
                        type: integer
                    type: object
                  namespaces:
                    description: The namespaces that differ from the default.
                    items:
                      properties:
                        max:
                          description: 'The most VMs that a namespace may have at once, kept and held ones included. Default: no limit.'
                          format: int32
                          maximum: 100000.0
                          minimum: 0.0
                          nullable: true
                          type: integer
                        name:
                          description: The namespace.
                          maxLength: 63
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                          type: string
                        weight:
                          description: 'Namespaces that wait get VMs in proportion to this. Default: 1.'
                          format: int32
                          maximum: 1000.0
                          minimum: 1.0
                          nullable: true
                          type: integer
                      required:
                      - name
                      type: object
                    maxItems: 256
                    type: array
                    x-kubernetes-validations:
                    - message: each namespace may be listed once
                      rule: self.all(a, self.exists_one(b, b.name == a.name))
                type: object
              staleLeaseSeconds:
                description: 'A worker that sends no heartbeat for this long loses its lease. Default: 600 for `linux`, otherwise 1800.'
                format: int32
                maximum: 2147483647.0
                minimum: 2.0
                nullable: true
                type: integer
              template:
                description: What every VM is a linked clone of. A change replaces the warm VMs and spares running leases.
                properties:
                  snapshot:
                    description: The snapshot to clone, where the source is an ordinary VM. A Proxmox template has no snapshots.
                    maxLength: 40
                    nullable: true
                    pattern: ^[A-Za-z][A-Za-z0-9_-]+$
                    type: string
                  vmid:
                    description: A Proxmox template. It must lie outside the range of every pool.
                    format: int32
                    maximum: 999999999.0
                    minimum: 100.0
                    type: integer
                required:
                - vmid
                type: object
              vmidRange:
                description: The pool's vmids, both ends included. Growing takes effect at once; vmids that leave the range drain first.
                properties:
                  max:
                    description: The last vmid. A pool has at most 100000.
                    format: int32
                    maximum: 999999999.0
                    minimum: 100.0
                    type: integer
                  min:
                    description: The first vmid.
                    format: int32
                    maximum: 999999999.0
                    minimum: 100.0
                    type: integer
                  takeFrom:
                    description: The pools whose ranges this one may overlap, so that one commit can move a boundary. It gets each vmid once the other has dropped it and it is clean.
                    items:
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                      type: string
                    maxItems: 16
                    type: array
                required:
                - max
                - min
                type: object
                x-kubernetes-validations:
                - message: min must not be greater than max; swap them
                  rule: self.min <= self.max
                - message: a pool has at most 100000 slots; narrow the range or split the pool
                  rule: self.max - self.min < 100000
              warm:
                default: 0
                description: How many booted, unleased VMs to keep ready, up to the free slots. `kubectl scale` sets this.
                format: int32
                maximum: 100000.0
                minimum: 0.0
                type: integer
            required:
            - guestType
            - template
            - vmidRange
            type: object
            x-kubernetes-validations:
            - fieldPath: .template.vmid
              message: the template lies inside vmidRange; move the range or the template
              rule: self.template.vmid < self.vmidRange.min || self.template.vmid > self.vmidRange.max
            - fieldPath: .nodes
              message: a node's template lies inside vmidRange; move the range or the template
              rule: '!has(self.nodes) || self.nodes.all(n, !has(n.template) || n.template.vmid < self.vmidRange.min || n.template.vmid > self.vmidRange.max)'
          status:
            default:
              observedGeneration: -1
            description: A report on the pool, written at most once a second.
            nullable: true
            properties:
              blocked:
                default: 0
                description: Slots that are out of service.
                format: int32
                type: integer
              blockedSlots:
                description: The first 20 blocked slots.
                items:
                  properties:
                    message:
                      description: What is in the way, and the cure.
                      type: string
                    reason:
                      description: '`ForeignGuest`, `StuckLock`, `LeftoverVolume` or `CleanupFailing`.'
                      type: string
                    vmid:
                      description: The slot.
                      format: int32
                      type: integer
                  required:
                  - message
                  - reason
                  - vmid
                  type: object
                type: array
              capacity:
                default: 0
                description: The size of the range.
                format: int32
                type: integer
              cleaning:
                default: 0
                description: Slots whose used VM is being destroyed.
                format: int32
                type: integer
              conditions:
                description: '`Ready`: the pool is sound. `Stalled`: a person must act. `Saturated`: over 80% is leased and jobs wait. `Degraded`: slots are blocked, a node is down or provisioning keeps failing. `Reconciling`: it waits for vmids from a pool in `takeFrom`.'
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
              draining:
                default: 0
                description: Slots that left the range and are not clean yet.
                format: int32
                type: integer
              free:
                default: 0
                description: Slots that can be granted now, warm ones included.
                format: int32
                type: integer
              freeVlans:
                description: The tags of `isolation.private` that no VM has, of this pool or another.
                format: int32
                nullable: true
                type: integer
              held:
                default: 0
                description: Those of them whose VM is held after its stage.
                format: int32
                type: integer
              leased:
                default: 0
                description: Slots under lease, draining ones included.
                format: int32
                type: integer
              namespaces:
                description: The 50 namespaces that use the pool most.
                items:
                  properties:
                    leased:
                      description: Its leases, kept and held ones included.
                      format: int32
                      type: integer
                    name:
                      description: The namespace.
                      type: string
                    queued:
                      description: Its jobs that wait.
                      format: int32
                      type: integer
                  required:
                  - leased
                  - name
                  - queued
                  type: object
                type: array
              nodes:
                description: The pool's nodes, and any other that has its VMs.
                items:
                  properties:
                    leased:
                      default: 0
                      description: Those of them that are leased.
                      format: int32
                      type: integer
                    memoryMiB:
                      description: The node's memory, if the token may read it.
                      format: int64
                      nullable: true
                      type: integer
                    name:
                      default: ''
                      description: The node.
                      type: string
                    state:
                      default: Unused
                      description: '`Active`, `Paused`, `Maintenance`, `Down`, or `Unused` for one that is not among the pool''s nodes just now.'
                      enum:
                      - Active
                      - Paused
                      - Maintenance
                      - Down
                      - Unused
                      type: string
                    vmMemoryMiB:
                      description: What one of the pool's VMs takes there.
                      format: int64
                      nullable: true
                      type: integer
                    vms:
                      default: 0
                      description: The pool's VMs there, in any state. At 0, the node is empty.
                      format: int32
                      type: integer
                  type: object
                type: array
              observedGeneration:
                default: -1
                description: The generation of the spec that is in force; -1 until the controller has seen the pool.
                format: int64
                type: integer
              outdated:
                default: 0
                description: VMs made from an earlier template or list of nodes. At 0, the old template can go.
                format: int32
                type: integer
              queued:
                default: 0
                description: Jobs that wait for this pool.
                format: int32
                type: integer
              staleLeaseSeconds:
                default: 0
                description: The stale window in force.
                format: int32
                type: integer
              templates:
                description: The pool's templates, as they were last seen.
                items:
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
                type: array
              warm:
                default: 0
                description: Booted, unleased VMs.
                format: int32
                type: integer
              warmTarget:
                default: 0
                description: How many of those the pool is to have now.
                format: int32
                type: integer
            type: object
        required:
        - spec
        title: VmPool
        type: object
    served: true
    storage: true
    subresources:
      scale:
        specReplicasPath: .spec.warm
        statusReplicasPath: .status.warm
      status: {}
