# A Windows pool for detonation and a Linux pool for static analysis, with 8 slots each.
# Both reach Proxmox through the Secret `proxmox` in the controller's namespace.
# docs/proxmox.md builds the bridge vmbr9, which leads nowhere.
apiVersion: sandpool.dev/v1alpha1
kind: VmPool
metadata:
  name: windows
spec:
  guestType: windows
  vmidRange: {min: 9100, max: 9107}
  template: {vmid: 9000}
  staleLeaseSeconds: 1800
  isolation:
    networks: [{bridge: vmbr9}]
  proxmox:
    namePrefix: sandgnat
---
apiVersion: sandpool.dev/v1alpha1
kind: VmPool
metadata:
  name: linux
spec:
  guestType: linux
  vmidRange: {min: 9200, max: 9207}
  template: {vmid: 9001}
  staleLeaseSeconds: 600
  isolation:
    networks: [{bridge: vmbr9}]
  proxmox:
    namePrefix: sandgnat-static
---
# The smallest job: one command, through the guest agent of a fresh Linux VM.
apiVersion: sandpool.dev/v1alpha1
kind: AnalysisJob
metadata:
  name: hello
spec:
  stages:
    - name: greet
      pool: linux
      exec: {command: [echo, hello]}
---
# A whole chain with no worker. `triage` stands for a program in your Linux template.
apiVersion: sandpool.dev/v1alpha1
kind: AnalysisJob
metadata:
  name: invoice-exe
spec:
  # With an id of its own, applying this again never detonates the sample twice.
  analysisId: 6f1c2a94-3b7e-4d58-9a10-52c7e8d0b3f6
  sample: {name: invoice.exe}
  ttlSecondsAfterFinished: 86400
  stages:
    - name: static
      pool: linux
      exec:
        command: [triage, --quick, /mnt/samples/invoice.exe]
        skipRestOnExitCodes: [10]
    - name: detonate
      pool: windows
      timed: {seconds: 300}
---
# A program outside uses the VM, and ends the stage with:
#   kubectl annotate aj by-worker finish.sandpool.dev/detonate=succeeded
apiVersion: sandpool.dev/v1alpha1
kind: AnalysisJob
metadata:
  name: by-worker
spec:
  stages:
    - name: detonate
      pool: windows
      worker: {}
      timeoutSeconds: 900
