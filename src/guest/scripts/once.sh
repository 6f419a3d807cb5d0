# shellcheck shell=sh disable=SC2154
# Runs the commands that standard input lists, and prints why they failed. Of several copies of this script one does the work.
mkdir -p "$notes" || exit
if mkdir "$notes/once" 2>/dev/null; then
  run_each "$notes/once/log" >"$notes/once/fault"
  : >"$notes/once/done"
fi
until [ -e "$notes/once/done" ]; do sleep 1; done
cat "$notes/once/fault"
