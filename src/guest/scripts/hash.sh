# shellcheck shell=sh disable=SC2154
# Prints the SHA-256 of the file $copy, which the agent is sending meanwhile.
exec sha256sum <"$copy"
