# shellcheck shell=sh disable=SC2154
# Copies up to $limit bytes of the file or folder that standard input names into $parts, in pieces of $piece bytes.
# The copy can neither block nor change while it is read. Prints its size and SHA-256.
missing() {
  echo "sandpool missing $1"
  exit 0
}
pack() {
  # Some builds of BusyBox cannot exclude.
  if tar -c -f - --exclude .sandpool /dev/null >/dev/null; then set -- --exclude .sandpool; fi
  tar -c -f - "$@" -C "$path" .
}
content() {
  if [ -n "$archive" ]; then pack 2>/dev/null; else cat <"$path"; fi
}
# These two stand in for `wc -c` and `head -c`, which in BusyBox go byte by byte.
size_of() {
  # shellcheck disable=SC2012
  ls -ln "$1" | { read -r _ _ _ _ size _ && echo "$size"; }
}
# It fails a little past the limit.
keep_start() (
  trap '' XFSZ
  ulimit -f $((limit / 512 + 1))
  cat
)

set -e
failed=
path=$(base64 -d && echo .)
path=${path%.}
mkdir -p "$parts"
cd "$work"
[ -e "$path" ] || missing "it does not exist"
if [ -n "$archive" ]; then
  [ -d "$path" ] || missing "it is not a folder"
else
  [ ! -d "$path" ] || missing "it is a folder; set archive"
  [ -f "$path" ] || missing "it is not a regular file"
  head -c 1 <"$path" >/dev/null || missing "it cannot be read"
fi
content | keep_start >"$parts/whole" || failed=1
cd "$parts"
bytes=$(size_of whole)
if [ "$bytes" -ge "$limit" ]; then
  dd if=/dev/null of=whole bs=1 seek="$limit" 2>/dev/null
  bytes=$limit
elif [ -n "$failed" ]; then
  exit 1
fi
[ -z "$archive" ] || [ "$bytes" -gt 0 ] || missing "the guest's tar failed"
number=0
while [ $((number * piece)) -lt "$bytes" ]; do
  dd if=whole of="$number" bs="$piece" skip="$number" count=1 2>/dev/null
  number=$((number + 1))
done
echo "sandpool copied $bytes $(sha256sum <whole)"
rm whole
