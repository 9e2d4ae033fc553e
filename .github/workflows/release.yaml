# Builds the wheel, the images and the chart for a tag, and publishes them. docs/images.md says what to set.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  REGISTRY: ${{ vars.REGISTRY }}

jobs:
  package:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.check.outputs.version }}
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v6
      - uses: azure/setup-helm@v4
      - id: check
        name: Check the tag and the registry
        run: |
          fail() { echo "::error::$1"; exit 1; }
          version=${GITHUB_REF_NAME#v}
          [ -n "$REGISTRY" ] || fail "Set the repository's variable REGISTRY, such as registry.example/team."
          [ "$(uv version --short)" = "$version" ] || fail "pyproject.toml does not have the version $version."
          grep -Fqx "version: $version" helm/cleave/Chart.yaml || fail "The chart's version is not $version."
          grep -Fqx "appVersion: \"$version\"" helm/cleave/Chart.yaml || fail "The chart's appVersion is not $version."
          echo "version=$version" >> "$GITHUB_OUTPUT"
      - name: Build the wheel, and a chart that names the registry
        run: |
          uv build --wheel --out-dir dist
          sed -i "s|^  registry: \"\"$|  registry: \"$REGISTRY\"|" helm/cleave/values.yaml
          helm package helm/cleave --destination dist
      - uses: actions/upload-artifact@v4
        with: {name: dist, path: dist}

  images:
    needs: package
    runs-on: ubuntu-24.04
    permissions: {contents: read, packages: write}
    strategy:
      matrix:
        include:
          - {name: cleave, file: Dockerfile, target: worker, platforms: "linux/amd64,linux/arm64"}
          - {name: cleave-frontend, file: Dockerfile, target: frontend, platforms: "linux/amd64,linux/arm64"}
          - {name: cleave-gpu, file: gpu.Dockerfile, target: worker, platforms: linux/amd64}
    steps:
      - name: Make room for the CUDA libraries
        if: matrix.name == 'cleave-gpu'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - uses: actions/checkout@v5
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - name: Log in
        env:
          NAME: ${{ secrets.REGISTRY_USERNAME || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || (startsWith(vars.REGISTRY, 'ghcr.io/') && github.token) || '' }}
        run: printenv PASSWORD | docker login "${REGISTRY%%/*}" --username "$NAME" --password-stdin
      - id: push
        uses: docker/build-push-action@v6
        with:
          context: .
          file: deploy/${{ matrix.file }}
          target: ${{ matrix.target }}
          platforms: ${{ matrix.platforms }}
          tags: ${{ vars.REGISTRY }}/${{ matrix.name }}:${{ needs.package.outputs.version }}
          push: true
      - name: Note the digest
        env:
          IMAGE: ${{ matrix.name }}@${{ steps.push.outputs.digest }}
        run: echo "$REGISTRY/$IMAGE" >> "$GITHUB_STEP_SUMMARY"

  # Last, so that no chart names an image that is missing.
  publish:
    needs: images
    runs-on: ubuntu-24.04
    permissions: {contents: write, packages: write}
    steps:
      - uses: azure/setup-helm@v4
      - uses: actions/download-artifact@v5
        with: {name: dist, path: dist}
      - name: Push the chart
        env:
          NAME: ${{ secrets.REGISTRY_USERNAME || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || (startsWith(vars.REGISTRY, 'ghcr.io/') && github.token) || '' }}
        run: |
          printenv PASSWORD | helm registry login "${REGISTRY%%/*}" --username "$NAME" --password-stdin
          helm push dist/cleave-*.tgz "oci://$REGISTRY/charts"
      - name: Attach the wheel and the chart to a release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes
