# shellcheck shell=sh disable=SC2154
# Runs the commands of `after`, and prints why they failed. Of several copies of this script one does the work.
mkdir -p "$notes" || exit
if mkdir "$notes/after" 2>/dev/null; then
  run_each "$notes/after/log" >"$notes/after/fault"
  : >"$notes/after/done"
fi
until [ -e "$notes/after/done" ]; do sleep 1; done
cat "$notes/after/fault"
