# shellcheck shell=sh disable=SC2154
# Copies up to $limit bytes of the file, folder or pattern that standard input names into $parts. The copy can neither
# block nor change while it is read. Prints its size, its SHA-256, whether it is compressed, and what it lacks.
# A copy of more than $piece bytes is cut into such pieces if $cut is set. Otherwise it is hashed later, while it is read.
missing() {
  printf 'sandpool missing %.2000s\n' "$1"
  exit 0
}
# This and `keep` stand in for `wc -c` and `head -c`, which in BusyBox go byte by byte.
size_of() {
  # shellcheck disable=SC2012
  ls -ln "$parts/$1" | { read -r _ _ _ _ size _ && echo "$size"; }
}
# Saves a command's output under the name $1, and prints its complaints. It fails a little past the limit.
keep() (
  copy=$1
  shift
  trap '' XFSZ
  ulimit -f $((limit / 512 + 1))
  { "$@" >"$parts/$copy"; } 2>&1
)
# A pattern for sandpool's own folder, as seen from here. Any other folder of that name is the sample's.
own_folder() {
  here=$(pwd -P)
  printf '%s\n' "./${own#"${here%/}"/}" | sed 's/[][*?\\]/\\&/g'
}
# Some builds of BusyBox cannot.
can_exclude() {
  tar -c -f - --exclude none /dev/null >/dev/null 2>&1
}
would_pack_own_folder() {
  here=$(pwd -P)
  for entry; do
    case ./${own#"${here%/}"/}/ in .//*) ;; "$entry"/*) can_exclude || return 0 ;; esac
  done
  return 1
}
pack() {
  if can_exclude; then set -- --exclude "$(own_folder)" "$@"; fi
  tar -c -f - "$@"
}
copy_entries() {
  # shellcheck disable=SC2016
  find "$@" -path "$(own_folder)" -prune -o ! -type s -exec sh -c '
    for entry; do
      if [ -d "$entry" ] && [ ! -L "$entry" ]; then
        mkdir -p "$0/$entry"
      else
        mkdir -p "$0/${entry%/*}" && cp -a "$entry" "$0/$entry"
      fi
    done' "$parts/tree" {} + 2>&1
  # This comes last, since each copy changes its folder's time.
  # shellcheck disable=SC2016
  find "$@" -path "$(own_folder)" -prune -o -type d -exec sh -c '
    for folder; do
      chown "$(stat -c %u:%g "$folder")" "$0/$folder" 2>/dev/null
      chmod "$(stat -c %a "$folder")" "$0/$folder" && touch -r "$folder" "$0/$folder"
    done' "$parts/tree" {} + 2>&1
}
# BusyBox's tar gives up at a file that shrinks. So if tar complains, it tries again on copies, which hold still.
archive() {
  if complaints=$(keep whole pack "$@"); then
    complaints=
    would_pack_own_folder "$@" || return 0
  else
    complaints=${complaints:-tar failed}
  fi
  kibibytes=$(du -ksc "$@" 2>/dev/null | tail -n 1 | cut -f 1)
  [ "$(size_of whole)" -lt "$limit" ] && [ "$kibibytes" -le $((limit / 1024)) ] || return 0
  if uncopied=$(copy_entries "$@"; cd "$parts/tree" && keep second pack .); then
    mv "$parts/second" "$parts/whole"
    complaints=$uncopied
  fi
  rm -rf "$parts/tree" "$parts/second"
}
exists() {
  [ -e "$1" ] || [ -L "$1" ]
}
# A pattern that matches nothing expands to itself, and a file may have that name.
# shellcheck disable=SC2254
is_match() {
  exists "$1" && case ${1##*/} in $part) true ;; *) false ;; esac
}
first_bytes() {
  printf '%s.' "$1" | tr -d '\200-\277'
}
# The shell matches byte by byte. So a name also matches if it has the pattern's fixed text, and fits the pattern once
# every character of both is cut to its first byte.
# shellcheck disable=SC2254
matches_only_by_characters() {
  case $1 in
    "$name" | $part) false ;;
    $fixed_text) case $(first_bytes "$1") in $(first_bytes "$part")) true ;; *) false ;; esac ;;
    *) false ;;
  esac
}
# shellcheck disable=SC2086,SC2254
archive_matches() {
  case $path in /*) cd / ;; esac
  rest=$path/ IFS=
  set -- .
  while [ -n "$rest" ]; do
    name=${rest%%/*} rest=${rest#*/}
    [ -n "$name" ] || continue
    # A backslash stands for itself.
    part=$(printf '%s.' "$name" | sed 's/\\/[\\\\]/g') && part=${part%.}
    fixed_text=$(printf '%s.' "$part" | sed 's/\[!\{0,1\}]\{0,1\}[^]]*]/*/g; s/?/*/g') && fixed_text=${fixed_text%.}
    for folder; do
      shift
      # A name such as a[1] does not match itself as a pattern.
      case $name in $part) ;; *) ! exists "$folder/$name" || set -- "$@" "$folder/$name" ;; esac
      case $part in
        . | ..) set -- "$@" "$folder/$part" ;;
        .*) ;;
        *) ! is_match "$folder"/$part || set -- "$@" "$folder"/$part ;;
      esac
      # The shell's own expansion passes over the names that begin with a dot.
      for entry in "$folder"/.*; do
        case ${entry##*/} in . | ..) ;; $part) ! exists "$entry" || set -- "$@" "$entry" ;; esac
      done
      for entry in "$folder"/*[!\ -~]* "$folder"/.*[!\ -~]*; do
        if exists "$entry" && matches_only_by_characters "${entry##*/}"; then set -- "$@" "$entry"; fi
      done
    done
  done
  unset IFS
  [ $# -gt 0 ] || missing "nothing matches it"
  archive "$@"
}
is_pattern() {
  case $path in *[*?]* | *\[*\]*) true ;; *) false ;; esac
}
# Compresses the copy if its middle shrinks by a quarter. gzip would take as long as the agent does.
compress() {
  [ "$bytes" -ge 262144 ] && command -v zstd >/dev/null || return
  dd if=whole bs=65536 skip=$((bytes / 131072)) count=1 | zstd -1 --single-thread >packed
  [ "$(size_of packed)" -lt 49152 ] && zstd -1 --single-thread <whole >packed &&
    [ "$(size_of packed)" -lt "$bytes" ] && rm whole && mv packed whole
}

export LC_ALL=C
path=$(base64 -d && echo .) || exit
path=${path%.}
mkdir -p "$parts" && cd "$work" || exit
own=$(pwd -P)/.sandpool
# Copies are named in the order of their making, and those that have been read would fill the disk.
for earlier in "${parts%/*}"/*; do
  [ "${earlier##*/}" -lt "${parts##*/}" ] 2>/dev/null && rm -rf "$earlier"
done

if is_pattern; then
  archive_matches
elif [ ! -e "$path" ]; then
  missing "it does not exist"
elif [ -n "$archive" ]; then
  [ -d "$path" ] || missing "it is not a folder"
  case $path in /*) ;; *) path=./$path ;; esac
  cd -P "$path" || exit
  archive .
else
  [ ! -d "$path" ] || missing "it is a folder; set archive"
  [ -f "$path" ] || missing "it is not a regular file"
  complaints=$(keep whole cat -- "$path") || complaints=${complaints:-cat failed}
fi

cd "$parts" || exit
[ -f whole ] && [ ! -L whole ] || missing "${complaints:-its copy was replaced}"
bytes=$(size_of whole) || exit
if [ "$bytes" -ge "$limit" ]; then
  dd if=/dev/null of=whole bs=1 seek="$limit" 2>/dev/null
  bytes=$limit complaints=
fi
[ "$bytes" -gt 0 ] || [ -z "$complaints" ] || missing "$complaints"
packing=
if compress 2>/dev/null; then packing=' zstd' bytes=$(size_of whole); fi
[ ! -e packed ] || rm packed
sha256=later number=0
if [ -n "$cut" ] || [ "$bytes" -le "$piece" ]; then
  sha256=$(sha256sum <whole) || exit
  number=$((bytes / piece))
fi
# Each piece is cut from the end, so that the copy never takes twice its room.
while [ "$number" -gt 0 ]; do
  why=$({ dd if=whole of="$number" bs="$piece" skip="$number" && dd if=/dev/null of=whole bs="$piece" seek="$number"; } 2>&1) ||
    missing "$why"
  number=$((number - 1))
done
mv whole 0 || exit
printf 'sandpool copied %s %s%s\n%.2000s' "$bytes" "${sha256%% *}" "$packing" "$complaints"
