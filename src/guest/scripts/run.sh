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
  exec 2>/dev/null
  trap '' XFSZ
  ulimit -f $((limit / 512 + 1))
  { tee "$1" <"$1.pipe" || [ $? -lt 128 ] || echo killed; } | sha256sum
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
hash_from() {
  if kill -0 "$1" 2>/dev/null; then echo open; else head -c 64; fi
}

# The payload sets the arguments, and the pipes are removed once they are open.
# shellcheck disable=SC2094,SC2120
run() {
  mkfifo stdout.pipe stderr.pipe && touch stdout stderr stdout.sha256 stderr.sha256 || exit
  # The command may rename or delete files, which does not affect a descriptor. The hashes have no name by then.
  exec 3<stdout 4<stderr 5<stdout.sha256 6<stderr.sha256
  capture stdout >stdout.sha256 &
  first=$!
  capture stderr >stderr.sha256 &
  second=$!
  (
    set -e
    rm stdout.pipe stderr.pipe stdout.sha256 stderr.sha256
    cat part.* >payload
    words=$(head -n 1 payload | base64 -d)
    # BusyBox's tail would give only the last 960 KiB of a line.
    sed 1d payload | base64 -d >stdin
    eval "$words"
    cd "$work"
    exec "$@" <"$state/stdin" 3<&- 4<&- 5<&- 6<&-
  ) >stdout.pipe 2>stderr.pipe
  code=$?
  await_captures "$first" "$second" 2>/dev/null
  out_hash=$(hash_from "$first" <&5) err_hash=$(hash_from "$second" <&6)
  mkdir -p "$state" && cd "$state" || return
  restore stdout <&3
  restore stderr <&4
  printf '%s\n' "$code" "$out_hash" "$err_hash" >ended && mv ended code
}

join() {
  set -- runner.*
  [ -e "$1" ] || lost "the guest has restarted, or its files are gone"
  check_boot "$1"
  while [ ! -e code ] && kill -0 "${1#runner.}" 2>/dev/null; do
    sleep 1
  done
  [ -s code ] || lost "it was killed with the script that ran it, or its files in the guest are gone"
  { read -r code; read -r out_hash; read -r err_hash; } <./code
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
printf '.%s\n' "$out_hash" "$err_hash"
[ ! -s fault ] || { echo . && head -c 2000 fault | base64; }
