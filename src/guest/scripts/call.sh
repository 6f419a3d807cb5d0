# shellcheck shell=sh disable=SC2154
# Runs the script on standard input as $user, for at most $seconds. Its own input is the pieces in $state, which must
# have $sha256. What keeps it from its work goes to $state/fault, so that it is not taken for something the command did.
fail() {
  printf '%s %s' "$1" "$2" >"$state/fault"
  exit 1
}
join_input() {
  cd "$state" || return
  printf '%s\n' in.* | xargs sh -c 'cat "$@" && rm "$@"' sh >input
  [ "$(sha256sum <input | head -c 64)" = "$sha256" ]
}
end_in_time() {
  exec </dev/null >/dev/null 3>&- 4<&- 5>&- 6>&-
  sleep "$seconds" &
  trap 'kill $!; exit' TERM
  wait
  printf 'TimedOut it did not end in %s s' "$seconds" >"$state/fault"
  kill -9 "$1"
}
# A child that has left the process group still has the variable, and one that has dropped that is still in the group.
# shellcheck disable=SC2013
end_children() {
  kill -9 "-$1"
  # Some versions of su give the command a process group of its own.
  if read -r group <"$state/group"; then kill -9 "-$group"; fi
  for _ in 1 2 3 4 5 6 7 8; do
    found=
    for pid in $(grep -ls "SANDPOOL_CALL=$id" /proc/[0-9]*/environ | cut -d / -f 3); do
      kill -9 "$pid" && found=1
    done
    [ -n "$found" ] || return 0
  done
}

# The shell would tell of a command that a signal has ended, in the command's own stream.
exec 5>&2 2>/dev/null 4<&0 </dev/null 3>>"$state/fault" 6>"$state/group"
chmod 700 "$state"
if [ -n "$sha256" ]; then
  (join_input) || fail Failed "the input did not arrive whole; the guest's disk may be full"
  exec <"$state/input"
  rm "$state/input"
fi
if [ -n "$user" ]; then
  id -u "$user" >/dev/null || fail NoSuchUser "the guest has no user $user"
  # Each user may then make files in the work folder, and none may replace sandpool's.
  chmod 1777 .
  set -- su -s /bin/sh "$user"
else
  set -- /bin/sh
fi
if command -v setsid >/dev/null; then set -- setsid "$@"; fi
(
  if [ -n "$seconds" ]; then
    read -r leader _ </proc/self/stat
    (end_in_time "$leader" & echo "$leader $!" >"$state/timer")
  fi
  export SANDPOOL_CALL="$id"
  # shellcheck disable=SC2016
  exec "$@" -c 'echo $$ >&6; exec 6>&-; eval "$(cat <&4)"' 2>&5 5>&-
)
code=$?
if read -r leader timer <"$state/timer"; then
  kill "$timer"
  read -r kind _ <"$state/fault"
  [ "$kind" != TimedOut ] || end_children "$leader"
fi
exit "$code"
