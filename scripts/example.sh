# shellcheck shell=bash
# Source this file from the repository's root to run the programs in tests/stack/examples.

source scripts/servers.sh

# Builds sandpool and the example $2 with the Cargo profile $1, then becomes the example, given the other arguments.
sandpool_example() {
  local profile=$1 example=$2 built
  shift 2
  # Cargo reports where it put each program, wherever its target directory is.
  built=$(cargo build --locked --workspace --profile "$profile" --bin sandpool --example "$example" \
    --message-format json-render-diagnostics) || return
  executable() { sed -n "s|.*\"executable\":\"\([^\"]*/$1\)\".*|\1|p" <<<"$built"; }
  exec "$(executable "$example")" --binary "${SANDPOOL_BINARY:-$(executable sandpool)}" "$@"
}
