# shellcheck shell=sh disable=SC2154
# Does what a call asks, as its user: $verb, with the arguments. What keeps it from that goes to descriptor 3.
fail() {
  printf '%s %s' "$1" "$2" >&3
  exit 1
}
# Only the end of a complaint is the system's. The rest has the path, which may say anything.
blame() {
  set -- "${1##*: }"
  case $1 in
    "No such file"* | "Not a directory"*) fail NotFound "$1" ;;
    "Permission denied"* | *"not permitted"* | Read-only*) fail PermissionDenied "$1" ;;
    "Is a directory"*) fail IsAFolder "$1" ;;
    *) fail Failed "$1" ;;
  esac
}
run_exec() {
  set_environment
  case $1 in
    */*)
      [ -e "$1" ] || fail NotFound "No such file or directory"
      [ -f "$1" ] && [ -x "$1" ] || fail PermissionDenied "Permission denied"
      ;;
    *) command -v "$1" >/dev/null || fail NotFound "No such program" ;;
  esac
  exec "$@" 3>&-
}
run_read() {
  size=$(stat -Lc %s "$1" 2>&1) || blame "$size"
  [ ! -d "$1" ] || blame "Is a directory"
  [ -f "$1" ] || fail Failed "It is not a regular file"
  [ "$size" -le "$limit" ] || fail TooLarge "It has $size bytes, and the limit is $limit"
  { why=$(cat "$1" 2>&1 >&4) || blame "$why"; } 4>&1
}
run_write() {
  why=$({ mkdir -p "${1%/*}/" && cat >"$1"; } 2>&1) || blame "$why"
}

exec 4<&-
if [ -n "$folder" ]; then
  case $folder in /*) ;; *) folder=./$folder ;; esac
  [ -d "$folder" ] || fail NotFound "No such folder to work in: $folder"
  cd "$folder" 2>/dev/null || fail PermissionDenied "Permission denied to work in $folder"
fi
if [ "$verb" != exec ]; then
  export LC_ALL=C
  case $1 in /*) ;; *) set -- "./$1" ;; esac
fi
"run_$verb" "$@"
