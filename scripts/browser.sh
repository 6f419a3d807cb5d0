# shellcheck shell=bash
# Source this file after servers.sh to put Chromium and its driver on PATH, from Debian's packages if they are not there.

sandpool_unpack_browser() {
  local prefix=$1 libraries
  debian_unpack "$prefix/debian" chromium chromium-driver fonts-inter fonts-dejavu-core || return
  # Chromium starts itself again, and so runs with this machine's loader. That needs its own C library.
  libraries=$prefix/debian/usr/lib/$(uname -m)-linux-gnu
  dpkg -L libc6 | sed -n "s|.*-linux-gnu/\([^/]*\.so.*\)|$libraries/\1|p" | xargs rm -f
  echo "<fontconfig><dir>$prefix/debian/usr/share/fonts</dir><cachedir>$prefix/fonts</cachedir></fontconfig>" >"$prefix/fonts.conf"
  mkdir "$prefix/bin"
  for program in bin/chromedriver lib/chromium/chromium; do
    cat >"$prefix/bin/${program##*/}" <<END
#!/bin/sh
export LD_LIBRARY_PATH="$libraries:$libraries/pulseaudio:$prefix/debian/usr/lib/chromium" FONTCONFIG_FILE="$prefix/fonts.conf"
exec "$prefix/debian/usr/$program" "\$@"
END
  done
  chmod +x "$prefix"/bin/*
}

if [[ ${SANDPOOL_SERVERS:-} != path ]] && ! type -P chromedriver >/dev/null; then
  sandpool_cached "browser-$(cat scripts/{browser,debian}.sh | sha256sum | cut -c1-12)" sandpool_unpack_browser
fi
