# shellcheck shell=bash
# Source this file after servers.sh to make OCI images.

sandpool_use_debian bin/umoci umoci 'ca-certificates!'
# shellcheck disable=SC2034
public_certificates=$(dirname "$(type -P umoci)")/../debian/usr/share/ca-certificates/mozilla

# Writes the archive $1, of one image with the tag $2 and the files in the folder $3. Further arguments go to `umoci config`.
# Prints the digest, which depends on nothing else but SOURCE_DATE_EPOCH.
oci_pack() (
  set -e
  output=$1 tag=$2 root=$3
  shift 3
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  plain=(--sort=name --format=gnu --owner=0 --group=0 --numeric-owner --mtime="@${SOURCE_DATE_EPOCH:-0}")
  created=$(date -u -d "@${SOURCE_DATE_EPOCH:-0}" +%FT%TZ)
  tar "${plain[@]}" -C "$root" -cf "$work/layer" .
  umoci init --layout "$work/image"
  umoci new --image "$work/image:$tag"
  umoci raw add-layer --image "$work/image:$tag" --history.created "$created" "$work/layer"
  umoci config --image "$work/image:$tag" --no-history --created "$created" "$@"
  umoci gc --layout "$work/image"
  tar "${plain[@]}" --mode=u=rwX,go=rX -C "$work/image" -cf "$output" .
  grep -o 'sha256:[0-9a-f]*' "$work/image/index.json"
)
