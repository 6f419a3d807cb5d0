# shellcheck shell=sh disable=SC2154
# Copies the files that standard input lists from the disc to $work, and checks them.
# Of several copies of this script one does the work, and all report it.
mount_disc() {
  disc=$state/disc
  mkdir -p "$disc"
  # The first read after a change of disc can fail, so the second follows at once.
  for pause in 0 0 1 1 2 2 2 2 2 2 2 2 2 2 2 2 2 2; do
    sleep $pause
    for drive in /dev/sr*; do
      if [ "$(dd if="$drive" bs=8 skip=4101 count=1 2>/dev/null)" = SANDPOOL ]; then
        mount -t iso9660 -o ro "$drive" "$disc"
        trap 'umount "$disc"' EXIT
        return
      fi
    done
  done
  echo "no CD drive has the disc SANDPOOL"
  exit 1
}

copy() {
  set -e
  disc=${SANDPOOL_DISC:-}
  [ -n "$disc" ] || mount_disc
  cd "$work"
  while read -r _ name; do
    rm -f "./$name"
    cp "$disc/$name" "./$name"
    chmod 755 "./$name"
  done <"$state/inputs"
  [ ! -s "$state/inputs" ] || sha256sum -c "$state/inputs"
}

mkdir -p "$state" || exit
if mkdir "$state/copying" 2>/dev/null; then
  base64 -d >"$state/inputs"
  (copy) >"$state/copying/log" 2>&1
  echo $? >"$state/copying/code"
  mv "$state/copying/code" "$state/copied"
fi
until [ -e "$state/copied" ]; do sleep 1; done
grep -v ': OK$' "$state/copying/log" >&2
exit "$(cat "$state/copied")"
