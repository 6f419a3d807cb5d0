# shellcheck shell=bash
# Source this file from the repository's root to put the servers and tools that tests/stack runs on PATH.
#
#   SANDPOOL_SERVERS=path   use the programs already on PATH and install nothing
#   SANDPOOL_CACHE=DIR      install into DIR
#   SANDPOOL_KUBERNETES=V   use this version of Kubernetes
#   SANDPOOL_POSTGRESQL=V   use this version of PostgreSQL

source scripts/debian.sh

# Root runs PostgreSQL as `nobody`, who cannot enter root's home. /var/tmp would be
# reachable too, but anyone could put programs there first.
if [[ $EUID -eq 0 ]]; then
  : "${SANDPOOL_CACHE:=/var/cache/sandpool}"
else
  : "${SANDPOOL_CACHE:=${XDG_CACHE_HOME:-$HOME/.cache}/sandpool}"
fi

sandpool_prepare_cache() {
  (umask 022 && mkdir -p "$SANDPOOL_CACHE") || return
  if [[ ! -O $SANDPOOL_CACHE || -n $(find -H "$SANDPOOL_CACHE" -maxdepth 0 -perm /022) ]]; then
    echo "$SANDPOOL_CACHE must be yours and writable by no one else; set SANDPOOL_CACHE" >&2
    return 1
  fi
}

# Prints the path of a program that installs conda packages.
sandpool_installer() {
  type -P micromamba || type -P mamba || type -P conda || sandpool_fetch_micromamba
}

sandpool_fetch_micromamba() {
  local program=$SANDPOOL_CACHE/micromamba platform
  if [[ ! -x $program ]]; then
    case $(uname -sm) in
      "Linux x86_64") platform=linux-64 ;;
      "Linux aarch64") platform=linux-aarch64 ;;
      *)
        echo "Install micromamba, mamba or conda first" >&2
        return 1
        ;;
    esac
    curl --fail --location --proto '=https' --max-time 300 --output "$program.part" \
      "https://github.com/mamba-org/micromamba-releases/releases/download/2.3.3-0/micromamba-$platform" &&
      chmod +x "$program.part" && mv "$program.part" "$program" || return
  fi
  echo "$program"
}

# Has the command $2 fill the cache's folder $1, unless it has before, and puts that folder's programs on PATH.
# The command gets the folder's path, then $3…. Name the folder after its contents, so that a change gets a new one.
sandpool_cached() {
  local prefix=$SANDPOOL_CACHE/$1
  sandpool_prepare_cache || return
  (
    umask 022
    flock 9 || exit
    [[ -e $prefix/.complete ]] && exit
    echo "Filling $prefix ${*:3}" >&2
    rm -rf "$prefix"
    "$2" "$prefix" "${@:3}" >&2 && touch "$prefix/.complete" && exit
    echo "That failed. The README says which programs you can put on PATH instead." >&2
    exit 1
  ) 9>"$SANDPOOL_CACHE/lock" || return
  export PATH=$prefix/bin:$PATH
}

sandpool_install() {
  local installer
  installer=$(sandpool_installer) &&
    "$installer" create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "${@:2}"
}

# Puts the given conda-forge packages on PATH.
sandpool_use() {
  sandpool_cached "env-$(echo "$*" | sha256sum | cut -c1-12)" sandpool_install "$@"
}

# Puts the given PyPI packages on PYTHONPATH, for the python3 that is on PATH.
sandpool_use_pypi() {
  local prefix
  prefix=$SANDPOOL_CACHE/pypi-$({ echo "$*" && python3 --version; } | sha256sum | cut -c1-12)
  (
    umask 022
    flock 9 || exit
    [[ -e $prefix/.complete ]] && exit
    python3 -m pip install --quiet --root-user-action ignore --upgrade --target "$prefix" "$@" >&2 && touch "$prefix/.complete"
  ) 9>"$SANDPOOL_CACHE/lock" || return
  export PYTHONPATH=$prefix${PYTHONPATH:+:$PYTHONPATH}
}

sandpool_unpack() {
  debian_unpack "$1/debian" "${@:3}" && debian_wrap "$1" "${2##*/}" "$2"
}

# Puts the program usr/$1 of Debian's packages $2… on PATH.
sandpool_use_debian() {
  sandpool_cached "debian-$({ echo "$*" && cat scripts/debian.sh; } | sha256sum | cut -c1-12)" sandpool_unpack "$@"
}

sandpool_servers() {
  local program
  case ${SANDPOOL_SERVERS:-conda} in
    conda)
      sandpool_use kubernetes-{server,client}="${SANDPOOL_KUBERNETES:-1.34.3}" kubernetes-helm=4.2.0 \
        etcd=3.4.16 postgresql="${SANDPOOL_POSTGRESQL:-17.10}" kustomize=5.8.1 lua=5.5.0
      ;;
    none) ;;
    path)
      for program in etcd kube-apiserver kubectl initdb postgres; do
        if ! type -P "$program" >/dev/null; then
          echo "SANDPOOL_SERVERS=path, but $program is not on PATH" >&2
          return 1
        fi
      done
      ;;
    *)
      echo "SANDPOOL_SERVERS must be 'conda' or 'path', not '$SANDPOOL_SERVERS'" >&2
      return 1
      ;;
  esac
}

sandpool_servers
