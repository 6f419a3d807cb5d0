# shellcheck shell=bash
# Source this file after servers.sh, from the repository's root, to give tests/stack real guests.
# It sets SANDPOOL_GUESTS to a folder that holds QEMU and a small Linux template, or leaves it empty.
#
#   SANDPOOL_REAL_GUESTS=auto       use them if they can be had, and say so if not (the default)
#   SANDPOOL_REAL_GUESTS=required   fail if they cannot be had
#   SANDPOOL_REAL_GUESTS=off        leave them out

sandpool_build_guests() {
  local prefix=$1
  sandpool_prepare_cache || return
  (
    umask 022
    flock 9 || exit
    [[ -e $prefix/.complete ]] && exit
    echo "Building a Linux guest from Debian's packages in $prefix" >&2
    rm -rf "$prefix"
    scripts/build-guest "$prefix" >"$prefix.log" 2>&1 && touch "$prefix/.complete"
  ) 9>"$SANDPOOL_CACHE/lock"
}

sandpool_guests() {
  local wanted=${SANDPOOL_REAL_GUESTS:-auto} prefix why
  # Named after its recipe, so that a change gets a new image.
  prefix=$SANDPOOL_CACHE/guest-$(cat scripts/build-guest scripts/debian.sh tests/guest/* | sha256sum | cut -c1-12)
  export SANDPOOL_GUESTS=
  if [[ ! $wanted =~ ^(auto|required|off)$ ]]; then
    echo "SANDPOOL_REAL_GUESTS must be 'auto', 'required' or 'off', not '$wanted'" >&2
    return 1
  elif [[ $wanted == off ]]; then
    why="SANDPOOL_REAL_GUESTS is off"
  elif [[ $(uname -sm) != "Linux x86_64" ]] || ! type -P apt-get >/dev/null; then
    why="they need Debian on x86-64"
  elif ! sandpool_build_guests "$prefix"; then
    why="their image could not be built; see $prefix.log"
  else
    SANDPOOL_GUESTS=$prefix
    return
  fi
  echo "Real guests are left out: $why" >&2
  [[ $wanted != required ]]
}

sandpool_guests
