# sandpool submit invoice.exe --profile triage --wait --output-dir out/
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
    networks: [{bridge: vmbr9}]
  holds: {maxSeconds: 86400, max: 2}
---
apiVersion: sandpool.dev/v1alpha1
kind: AnalysisProfile
metadata:
  name: triage
spec:
  description: Describes a file, then runs it in a second VM and keeps what it drops
  ttlSecondsAfterFinished: 604800
  stages:
    - name: static
      pool: triage
      inputs:
        - {sample: true}
        - name: describe.sh
          text: |
            echo "bytes: $(wc -c <"$1")"
            strings "$1" | grep -Eo 'https?://[^ "]+' | sed 's/^/url: /'
      exec: {command: [sh, -c, 'sh describe.sh "$0" >report.txt', $(SAMPLE)]}
      outputs:
        - {name: report, path: report.txt}
    - name: detonate
      pool: triage
      inputs:
        - {sample: true}
        - {name: static.txt, from: static/report}
      exec: {command: [sh, -c, 'cat static.txt; timeout 60 "$0"; ls /tmp', $(SAMPLE)]}
      outputs:
        - {name: dropped, path: /tmp, archive: true, optional: true}
      screenshots: {everySeconds: 5}
      hold: {when: Failed, seconds: 3600}
