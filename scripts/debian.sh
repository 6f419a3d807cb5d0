# shellcheck shell=bash
# Source this file to unpack Debian's packages. They are never installed, so that needs no root, starts no service and
# leaves the machine's own programs alone.

# Unpacks the packages $2… into the folder $1, with every library that they need.
# A name that ends in "!" is unpacked alone, and "linux-image!" or "linux-image-cloud!" is the current kernel.
debian_unpack() {
  local root=$1 apt=$1.apt package whole=()
  shift
  mkdir -p "$apt"/{lists,archives}/partial "$root"/usr/{bin,sbin,lib,lib64}
  # With an empty record of what is installed, apt fetches every library too.
  : >"$apt/status"
  local private=(-qq -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)" -o Acquire::Retries=3
    -o Dir::State::status="$apt/status" -o Dir::State::lists="$apt/lists" -o Dir::Cache="$apt")
  apt-get "${private[@]}" update || return
  for package in "$@"; do
    if [[ $package == 'linux-image!' || $package == 'linux-image-cloud!' ]]; then
      package=$(apt-cache "${private[@]}" depends "${package%!}-amd64" | grep -om1 'linux-image-[0-9].*')!
    fi
    if [[ $package == *! ]]; then
      (cd "$apt/archives" && apt-get "${private[@]}" download "${package%!}") || return
    else
      whole+=("$package")
    fi
  done
  apt-get "${private[@]}" install --yes --download-only --no-install-recommends "${whole[@]}" || return

  ln -s usr/{bin,sbin,lib,lib64} "$root"
  for package in "$apt"/archives/*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink --no-same-owner -C "$root" || return
  done
  rm -r "$apt"
}

# Makes $1/bin/$2, which runs the program usr/$3 of the packages in $1/debian with their libraries.
debian_wrap() {
  mkdir -p "$1/bin"
  cat >"$1/bin/$2" <<END
#!/bin/sh
debian=\${0%/*}/../debian
libraries=\$debian/usr/lib/$(uname -m)-linux-gnu
export QEMU_MODULE_DIR="\$libraries/qemu" MKE2FS_CONFIG="\$debian/etc/mke2fs.conf"
exec "\$libraries"/ld-linux-*.so.? --library-path "\$libraries" --argv0 $2 "\$debian/usr/$3" "\$@"
END
  chmod +x "$1/bin/$2"
}

# Copies the libraries that the program $2 links into the root folder $1, each to the path that it has here.
copy_libraries() {
  ldd "$2" | grep -o '/[^ ]*' | xargs cp --dereference --parents --target-directory "$1"
}
