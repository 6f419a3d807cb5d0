# sandpool submit invoice.exe --profile windows --wait
# This needs the pool `tools` from profiles.yaml, and a template built as in docs/windows.md. It has not met a real Windows.
apiVersion: sandpool.dev/v1alpha1
kind: VmPool
metadata:
  name: desktop
spec:
  guestType: windows
  vmidRange: {min: 9320, max: 9327}
  template: {vmid: 9000}
  proxmox: {resourcePool: sandpool}
  guest: {shell: PowerShell, discStorage: sandpool-iso, user: lab}
  isolation:
    private: {bridge: vmbr8}
  holds: {maxSeconds: 86400, max: 2}
---
apiVersion: sandpool.dev/v1alpha1
kind: AnalysisProfile
metadata:
  name: windows
spec:
  description: Opens a file on a Windows desktop for two minutes, behind a fake internet, and then examines the disk from a second VM
  ttlSecondsAfterFinished: 604800
  stages:
    - name: detonate
      pool: desktop
      detonate: {seconds: 120}
      gateway: {pool: tools}
      screenshots: {everySeconds: 5}
    - name: examine
      pool: tools
      disks: [{from: detonate}]
      inputs: [{sample: true}, {name: network.json, from: detonate/network}]
      exec: {command: [sandpool-examine]}
      outputs:
        - {name: report, path: report.json}
        - {name: changed, path: changed, archive: true, maxBytes: 536870912}
