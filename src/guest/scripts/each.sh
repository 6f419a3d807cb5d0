# shellcheck shell=sh disable=SC2154
# Runs the commands that standard input lists, in $work, with their output in the file $1.
# It stops at the first that fails, and says how.
run_each() {
  log=$1
  while read -r line; do
    eval "$(echo "$line" | base64 -d)"
    (cd "$work" || cd / && exec "$@") </dev/null >"$log" 2>&1 && continue
    echo "$1 exited with code $?$(tail -c 300 "$log" | sed '1s/^/: /')"
    return 1
  done
}
