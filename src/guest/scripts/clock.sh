# shellcheck shell=sh
# Prints the guest's time, and a text that changes whenever it boots.
echo "sandpool clock $(date +%s.%N) $(cat /proc/sys/kernel/random/boot_id 2>/dev/null)"
