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
# A chain whose templates fetch and start the sample themselves. `triage` stands for a program in your Linux template.
# To have sandpool start it and report on it, see profiles.yaml.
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
