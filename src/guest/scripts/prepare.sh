# shellcheck shell=sh disable=SC2154
# Stores standard input as $part in the folder $state. With the last part, writes the $ticket to run the command.
set -e
mkdir -p "$state"
cd "$state"
cat >"new.$$"
mv "new.$$" "$part"
if [ -n "$ticket" ]; then
  cat /proc/sys/kernel/random/boot_id >"ticket.$ticket" 2>/dev/null || :
fi
