# shellcheck shell=sh disable=SC2154
# Runs the command in $work if $ticket is still there, or else waits for whoever took it. Then reports.
lost() {
  echo "sandpool lost $1"
  exit
}
# A restart can undo the taking of a ticket, so a ticket is good for one boot.
check_boot() {
  [ "$(cat "$1")" = "$(cat /proc/sys/kernel/random/boot_id 2>/dev/null)" ] || lost "the guest has restarted"
}

cd "$state" || lost "its files in the guest are gone"
if mv "ticket.$ticket" "runner.$$" 2>/dev/null; then
  check_boot "runner.$$"
  (
    set -e
    cat part.* >payload
    words=$(head -n 1 payload | base64 -d)
    tail -n 1 payload | base64 -d >stdin
    eval "$words"
    cd "$work"
    exec "$@" <"$state/stdin"
  ) >stdout 2>stderr
  echo $? >ended
  mv ended code
else
  set -- runner.*
  [ -e "$1" ] || lost "the guest has restarted, or its files are gone"
  check_boot "$1"
  while [ ! -e code ] && kill -0 "${1#runner.}" 2>/dev/null; do
    sleep 1
  done
fi

[ -s code ] || lost "it was killed with the script that ran it, or its files in the guest are gone"
echo "sandpool exit $(cat code)"
for stream in stdout stderr; do
  echo .
  tail -c 4100 "$stream" | base64
done
