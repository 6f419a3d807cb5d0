# sandpool submit invoice.sh --profile triage --wait
# Template 9003 is the tools image: see docs/tools-image.md. Here it is the victim, the gateway and the examiner.
apiVersion: sandpool.dev/v1alpha1
kind: VmPool
metadata:
  name: triage
spec:
  guestType: linux
  vmidRange: {min: 9300, max: 9307}
  template: {vmid: 9003}
  proxmox: {resourcePool: sandpool}
  # Files need both. `sandpool grants` prints the command that makes the storage.
  guest: {shell: Posix, discStorage: sandpool-iso}
  isolation:
    private: {bridge: vmbr8}
  holds: {maxSeconds: 86400, max: 2}
---
apiVersion: sandpool.dev/v1alpha1
kind: VmPool
metadata:
  name: tools
spec:
  guestType: tools
  vmidRange: {min: 9310, max: 9317}
  template: {vmid: 9003}
  proxmox: {resourcePool: sandpool}
  guest: {shell: Posix, discStorage: sandpool-iso}
  isolation:
    private: {bridge: vmbr8}
---
apiVersion: sandpool.dev/v1alpha1
kind: AnalysisProfile
metadata:
  name: triage
spec:
  description: Runs a Linux program or script for a minute, as root, behind a fake internet, and then examines the disk from a second VM
  ttlSecondsAfterFinished: 604800
  stages:
    - name: detonate
      pool: triage
      detonate: {seconds: 60}
      outputs:
        - {name: printed, path: .sandpool/printed}
      gateway: {pool: tools}
      screenshots: {everySeconds: 5}
    - name: examine
      pool: tools
      disks: [{from: detonate}]
      # For YARA, upload your rules and add: {name: rules.yar, sha256: …}
      inputs: [{sample: true}, {name: network.json, from: detonate/network}]
      exec: {command: [sandpool-examine]}
      outputs:
        - {name: report, path: report.json}
        - {name: changed, path: changed, archive: true, maxBytes: 536870912}
