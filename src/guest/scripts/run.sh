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
# Keeps a little more than $limit bytes of a stream. The hash is taken as the stream passes, so it shows any later
# change to the file. The extra line spoils the hash if tee is killed.
capture() {
  exec >/dev/null 2>&1
  trap '' XFSZ
  ulimit -f $((limit / 512 + 1))
  { tee "$1" <"$1.pipe" || [ $? -lt 128 ] || echo killed; } | sha256sum >>"$1.sha256"
}
# A child that lives on keeps the streams open, so this does not wait long.
await_captures() {
  for pause in 0.01 0.02 0.05 0.1 0.2 0.5 1 1; do
    kill -0 "$1" || kill -0 "$2" || return 0
    sleep $pause
  done
}
restore() {
  [ -e "$1" ] || cat >"$1"
}

run() {
  mkfifo stdout.pipe stderr.pipe && touch stdout stderr stdout.sha256 stderr.sha256 || exit
  # The command may rename or delete these files, which does not affect a descriptor.
  exec 3<stdout 4<stderr 5<stdout.sha256 6<stderr.sha256
  capture stdout &
  first=$!
  capture stderr &
  (
    set -e
    rm stdout.pipe stderr.pipe
    cat part.* >payload
    words=$(head -n 1 payload | base64 -d)
    tail -n 1 payload | base64 -d >stdin
    eval "$words"
    cd "$work"
    exec "$@" <"$state/stdin" 3<&- 4<&- 5<&- 6<&-
  ) >stdout.pipe 2>stderr.pipe
  code=$?
  await_captures "$first" $! 2>/dev/null
  mkdir -p "$state" && cd "$state" || return
  restore stdout <&3
  restore stderr <&4
  restore stdout.sha256 <&5
  restore stderr.sha256 <&6
  echo "$code" >ended && mv ended code
}

join() {
  set -- runner.*
  [ -e "$1" ] || lost "the guest has restarted, or its files are gone"
  check_boot "$1"
  while [ ! -e code ] && kill -0 "${1#runner.}" 2>/dev/null; do
    sleep 1
  done
  [ -s code ] || lost "it was killed with the script that ran it, or its files in the guest are gone"
  code=$(cat code)
}

cd "$state" || lost "its files in the guest are gone"
if mv "ticket.$ticket" "runner.$$" 2>/dev/null; then
  check_boot "runner.$$"
  run
else
  join
fi

echo "sandpool exit $code"
for stream in stdout stderr; do
  echo .
  tail -c 4100 "$stream" | base64
done
for stream in stdout stderr; do
  echo .
  head -c 64 "$stream.sha256"
done
