# Publishes the wheel and the source archive as a GitHub release, when a tag such as v1.0.0 is pushed.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Check the tag
        run: |
          version=$(sed -n 's/^version = "\(.*\)"$/\1/p' pyproject.toml)
          if [[ $GITHUB_REF_NAME != "v$version" ]]; then
            echo "::error::The tag is $GITHUB_REF_NAME, but pyproject.toml has the version $version."
            exit 1
          fi
      - name: Build
        run: |
          python -m pip install build
          python -m build
      - name: Try the wheel
        run: |
          python -m pip install --no-deps dist/*.whl
          [[ $(kvscrub --version) == "kvscrub ${GITHUB_REF_NAME#v}" ]]
      - uses: actions/upload-artifact@v7
        with:
          name: dist
          path: dist
          if-no-files-found: error

  # A job of its own, so that nothing that the build downloads can write to the repository.
  publish:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          changelog=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/blob/$GITHUB_REF_NAME/CHANGELOG.md
          options=(--repo "$GITHUB_REPOSITORY" --verify-tag --notes "See the [changelog]($changelog).")
          if [[ $GITHUB_REF_NAME =~ (a|b|rc|dev)[0-9]+$ ]]; then options+=(--prerelease); fi
          gh release create "$GITHUB_REF_NAME" dist/* "${options[@]}"
