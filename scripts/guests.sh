# shellcheck shell=bash
# Source this file after servers.sh, from the repository's root, to give tests/stack real guests.
# It sets SANDPOOL_GUESTS to a folder that holds QEMU and a small Linux template, and SANDPOOL_TOOLS_IMAGE to the
# tools image, or leaves both empty. With them it puts Debian's tcpdump on PATH, which needs `-Z root` when root runs it.
#
#   SANDPOOL_REAL_GUESTS=auto       use them if they can be had, and say so if not (the default)
#   SANDPOOL_REAL_GUESTS=required   fail if they cannot be had
#   SANDPOOL_REAL_GUESTS=off        leave them out

# Has the command $2… fill the folder $1, unless it has before.
sandpool_build_guest() {
  local prefix=$1
  sandpool_prepare_cache || return
  (
    umask 022
    flock 9 || exit
    [[ -e $prefix/.complete ]] && exit
    echo "Building a Linux guest from Debian's packages in $prefix" >&2
    rm -rf "$prefix"
    mkdir "$prefix" && "${@:2}" >"$prefix.log" 2>&1 && touch "$prefix/.complete"
  ) 9>"$SANDPOOL_CACHE/lock"
}

# Prints a name for the recipe that is in the files and folders $@, so that a change to it gets a new image.
sandpool_recipe() {
  find "$@" -name __pycache__ -prune -o -type f -print0 | LC_ALL=C sort -z | xargs -0 sha256sum | sha256sum | cut -c1-12
}

sandpool_guests() {
  local wanted=${SANDPOOL_REAL_GUESTS:-auto} prefix tools why
  prefix=$SANDPOOL_CACHE/guest-$(sandpool_recipe scripts/build-guest scripts/debian.sh tests/guest)
  tools=$SANDPOOL_CACHE/tools-$(sandpool_recipe scripts/build-tools-image scripts/debian.sh tools)
  export SANDPOOL_GUESTS='' SANDPOOL_TOOLS_IMAGE=''
  if [[ ! $wanted =~ ^(auto|required|off)$ ]]; then
    echo "SANDPOOL_REAL_GUESTS must be 'auto', 'required' or 'off', not '$wanted'" >&2
    return 1
  elif [[ $wanted == off ]]; then
    why="SANDPOOL_REAL_GUESTS is off"
  elif [[ $(uname -sm) != "Linux x86_64" ]] || ! type -P apt-get >/dev/null; then
    why="they need Debian on x86-64"
  elif ! sandpool_build_guest "$prefix" scripts/build-guest "$prefix"; then
    why="their image could not be built; see $prefix.log"
  elif ! sandpool_build_guest "$tools" scripts/build-tools-image "$tools/tools.qcow2"; then
    why="the tools image could not be built; see $tools.log"
  elif ! sandpool_use_debian bin/tcpdump tcpdump; then
    why="tcpdump could not be unpacked"
  else
    SANDPOOL_GUESTS=$prefix SANDPOOL_TOOLS_IMAGE=$tools/tools.qcow2
    return
  fi
  echo "Real guests are left out: $why" >&2
  [[ $wanted != required ]]
}

sandpool_guests
