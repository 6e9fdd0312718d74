# Runs the compatibility tests with vLLM's newest release. After a failure, follow the steps for a new
# release in docs/development.md.
name: Newest vLLM

on:
  schedule:
    - cron: "23 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  hooks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      # A release that needs a newer Python must fail the next step, and not be passed over.
      - name: Find the newest release
        run: |
          release=$(python -m pip index versions --ignore-requires-python vllm | sed -n 's/^vllm (\(.*\))$/\1/p')
          echo "RELEASE=${release:?pip named no release of vLLM}" | tee -a "$GITHUB_ENV"
      - name: Run the compatibility tests
        run: ./run --vllm "$RELEASE" pytest -n 2 -m hooks
