# Never run: actionlint is all that has checked it.
name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, arch: amd64}
          - {runner: ubuntu-24.04-arm, arch: arm64}
    runs-on: ${{ matrix.runner }}
    container: rust:1.95-bookworm
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
      - name: Build the program and the image
        shell: bash
        run: |
          git config --global safe.directory "$PWD"
          program=$(scripts/build-release)
          test "$("$program" --version)" = "sandpool ${GITHUB_REF_NAME#v}"
          SANDPOOL_BINARY=$program scripts/image "dist/image-$ARCH.tar"
          tar -czf "dist/sandpool-linux-$ARCH.tar.gz" LICENSE -C "$(dirname "$program")" sandpool
      - uses: actions/upload-artifact@v4
        with: {name: "${{ matrix.arch }}", path: dist}

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions: {contents: write, packages: write}
    env:
      GH_TOKEN: ${{ github.token }}
      REGISTRY: ${{ vars.REGISTRY || 'ghcr.io' }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with: {path: dist, merge-multiple: true}
      - name: Push the image and the chart
        run: |
          image=$REGISTRY/${GITHUB_REPOSITORY,,} version=${GITHUB_REF_NAME#v}
          podman login --username "$GITHUB_ACTOR" --password-stdin "$REGISTRY" <<<"$GH_TOKEN"
          podman manifest create release
          for archive in dist/image-*.tar; do podman manifest add release "oci-archive:$archive"; done
          podman manifest push --all --digestfile digest release "docker://$image:$version"

          sed -i -e "s|^  repository: .*|  repository: $image|" -e "s|^  digest: .*|  digest: $(cat digest)|" charts/sandpool/values.yaml
          helm package charts/sandpool --destination dist
          helm registry login --username "$GITHUB_ACTOR" --password-stdin "$REGISTRY" <<<"$GH_TOKEN"
          helm push "dist/sandpool-$version.tgz" "oci://$REGISTRY/${GITHUB_REPOSITORY_OWNER,,}/charts"
      - name: Publish the programs
        working-directory: dist
        run: |
          sha256sum sandpool-* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --generate-notes sandpool-* SHA256SUMS
