# shellcheck shell=sh disable=SC2154
# Prints the SHA-256 of the file $copy. It runs only while the agent, which is sending that file, has nothing to do.
renice -n 19 -p $$ >/dev/null 2>&1
exec sha256sum <"$copy"
