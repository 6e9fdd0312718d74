#!/usr/bin/env bash
# Waits for a server to start, and succeeds only if kvscrub protects every worker.
#
#   wait_until_protected.sh URL [SECONDS]
#
# It waits for 600 seconds by default. The exit status is 0 if the server is protected, 1 if it is
# not, and 2 if it gave no answer in time.
set -euo pipefail

url=${1:?usage: wait_until_protected.sh URL [SECONDS]}
deadline=$((SECONDS + ${2:-600}))

until report=$(kvscrub status --json "$url" 2>&1) || [[ $report == *'"error": null'* ]]; do
  if ((SECONDS >= deadline)); then
    echo "$report"
    exit 2
  fi
  sleep 1
done
exec kvscrub status "$url"
