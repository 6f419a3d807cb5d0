# shellcheck shell=bash
# Source this file after scripts/servers.sh, to put Debian's Python on PATH with the examiner and its libraries.

unpack() {
  local program
  debian_unpack "$1/debian" python3-tsk python3-yara e2fsprogs fdisk ntfs-3g || return
  for program in bin/python3 sbin/{debugfs,mke2fs,mkntfs,sfdisk}; do
    debian_wrap "$1" "${program#*/}" "$program"
  done
}

examiner=examiner-$(cat scripts/debian.sh tests/examiner/python.sh | sha256sum | cut -c1-12)
sandpool_cached "$examiner" unpack
export PYTHONHOME=$SANDPOOL_CACHE/$examiner/debian/usr PYTHONPATH=$PWD/tools${PYTHONPATH:+:$PYTHONPATH}
export PYTHONPYCACHEPREFIX=$SANDPOOL_CACHE/$examiner/compiled
