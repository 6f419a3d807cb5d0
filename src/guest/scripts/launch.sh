# shellcheck shell=sh disable=SC2154
# Starts the sample if $ticket is still there, or else waits for whoever took it. Then answers.
# The payload's lines are the sample's path, its command, and the commands of `before`.
refuse() {
  printf 'sandpool refused %s\n' "$1"
  exit
}
line() {
  sed -n "$1p" "$state/payload" | base64 -d
}
first_bytes() {
  od -An -v -tx1 -N20 "$1" | tr -d ' \n'
}
number_at() {
  od -An -tu"$2" -j"$1" -N"$2" "$sample" | tr -d ' \n'
}

# A shell that is given a file which the kernel will not run reads it as a script, and that would pass for a start.
check_format() {
  case $(first_bytes "$sample") in
    7f454c46*) check_program ;;
    2321*) check_script ;;
    504b0304* | 504b0506*) refuse "it is a zip archive; submit what is in it, or name a program for it in detonate.command" ;;
    4d5a*) refuse "it is a Windows program; use a pool of Windows guests" ;;
    *) is_shell_text || refuse "it is neither a program nor a script that begins with #!; name a program for it in detonate.command" ;;
  esac
  case $(head -c 256 "$sample" | head -n 1) in
    *"$(printf '\r')") [ "$(head -c 4 "$sample")" = "$(printf '\177ELF')" ] ||
      refuse "it is a script with Windows line ends (CRLF); convert them, or name its interpreter in detonate.command" ;;
  esac
}

is_shell_text() {
  [ "${sample%.sh}" != "$sample" ] && ! head -c 256 "$sample" | head -n 1 | od -An -v -tx1 | grep -q ' 00'
}

# The last two fields of those bytes are the kind of file and the processor. A 64-bit x86 also runs 32-bit programs.
check_program() {
  case $(first_bytes "$sample" | cut -c 33-)/$(first_bytes /bin/sh | cut -c 37-) in
    0[23]000300/3e00 | 0[23]00"$(first_bytes /bin/sh | cut -c 37-)"/*) ;;
    *) refuse "it is an ELF file, but no program for this guest's processor; name an emulator in detonate.command" ;;
  esac
  # The kernel ignores the byte that says whether a program has 64 or 32 bits, and some samples falsify it.
  has_headers 32 54 56 || has_headers 28 42 32 || refuse "it is an ELF file whose headers are damaged or cut off"
}

# Takes the places at which the start and the size of the program headers are, and the size that the kernel demands.
has_headers() {
  set -- "$(number_at "$1" 4)" "$(number_at "$2" 2)" "$(number_at $(($2 + 2)) 2)" "$3"
  [ "$2" -eq "$4" ] && [ "$3" -gt 0 ] && [ $(($1 + $2 * $3)) -le "$(wc -c <"$sample")" ]
}

check_script() {
  read -r interpreter arguments <<END
$(head -c 256 "$sample" | head -n 1 | cut -c 3- | tr -d '\r')
END
  if [ "${interpreter##*/}" = env ] && command -v "$interpreter" >/dev/null; then
    interpreter=$(printf '%s\n' "$arguments" | tr '\t' ' ' | tr ' ' '\n' | grep -v -e '^-' -e = -e '^$' | head -n 1)
  fi
  command -v "$interpreter" >/dev/null ||
    refuse "the guest lacks its interpreter, $interpreter; add that to the template, or name another in detonate.command"
}

# A shell closes its saved copy of a descriptor once exec has succeeded, and runs its trap only if exec has failed.
# Bash does the latter only with execfail.
# shellcheck disable=SC2016
write_starter() {
  line 2
  printf '\n%s' '[ -z "$BASH_VERSION" ] || shopt -s execfail' 'exec 4>"${0%/*}/pipe"' "trap 'echo \$? >\"\${0%/*}/failed\"' EXIT" '{ exec "$@"; } 4>&-'
}

# In a session of its own, a sample that signals its process group reaches neither the agent nor this script.
supervise() {
  if [ -n "$user" ]; then set -- su -s /bin/sh "$user"; else set -- /bin/sh; fi
  if command -v setsid; then set -- setsid "$@"; fi
  {
    "$@" "$notes/start" 2>&1
    echo $? >"$notes/exit"
  } | keep_printed
}

# A sample must be able to print on when the file is full.
keep_printed() {
  trap '' XFSZ
  ulimit -f $((limit / 512 + 1))
  tee "$work/.sandpool/printed"
}

# The payload's second line sets the arguments to the sample's command.
# shellcheck disable=SC2120
launch() {
  { cat "$state"/part.* >"$state/payload" && cd "$work"; } || refuse "sandpool's files in the guest are gone"
  sample=$(line 1)
  eval "$(line 2)"
  [ -e "$sample" ] || refuse "something in the guest has removed it, perhaps a virus scanner; turn that off in the template"
  [ -s "$sample" ] || refuse "it is an empty file"
  [ "$1" != "$sample" ] || check_format
  { write_starter >"$notes/start" && mkfifo "$notes/pipe" && : >"$notes/exit" && : >"$notes/failed"; } || refuse "cannot write to $notes"
  if [ -n "$user" ]; then
    # The other notes stay root's, so that the sample cannot forge them.
    { chmod 755 "$notes" && chown "$user" "$notes/start" "$notes/pipe" "$notes/failed" . ./* && su -s /bin/sh "$user" -c "test -r '$notes/start'"; } ||
      refuse "the guest has no user $user; add that to the template, or correct the pool's spec.guest.user"
  fi
  began=$(cut -d . -f 1 /proc/uptime)
  fault=$(sed 1,2d "$state/payload" | run_each "$state/before") || refuse "in detonate.before, $fault"
  # The controller may have given up by now, and said that the sample was not started.
  [ $(($(cut -d . -f 1 /proc/uptime) - began)) -le "$patience" ] || refuse "the commands of before did not end in time"

  supervise >/dev/null 2>&1 &
  read -r _ <"$notes/pipe"
  # From here on the sample may have changed any program, so only the shell's own commands are used.
  [ -s "$notes/failed" ] || return 0
  read -r code <"$notes/failed"
  [ "$code" = 127 ] || refuse "the guest may not run $1, or does not know its format"
  refuse "the guest lacks $1, or the loader that it asks for"
}

exec </dev/null
if mv "$state/ticket.$ticket" "$state/runner.$$" 2>/dev/null; then
  # A restart can undo the taking of a ticket, so a ticket is good for one boot.
  [ "$(cat "$state/runner.$$")" = "$(cat /proc/sys/kernel/random/boot_id 2>/dev/null)" ] || exit 0
  mkdir -p "$notes" || refuse "cannot make $notes"
  (launch && echo "sandpool started") >"$notes/answer" 2>/dev/null
else
  set -- "$state"/runner.*
  while [ ! -s "$notes/answer" ] && kill -0 "${1##*.}" 2>/dev/null; do sleep 1; done
fi
[ ! -s "$notes/answer" ] || while read -r answer; do printf '%s\n' "$answer"; done <"$notes/answer"
