#!/usr/bin/env bash
# Starts a `vllm serve` that stops rather than serve unprotected, offloads blocks to host memory,
# recovers from a NaN, and zeroes the cached and offloaded blocks that are unused for five minutes.
#
#   strict_server.sh MODEL [vllm serve flags]
#
# VLLM_API_KEY       Required: the key that clients send.
# KVSCRUB_ADMIN_KEY  Required: the key that opens the routes for audit, reset and forget.
# KVSCRUB_RETENTION  5m unless you set it.
# OFFLOAD_GIB        The host memory for offloaded blocks: 16 unless you set it.
set -euo pipefail

fail() { echo "strict_server.sh: $*" >&2; exit 2; }

[[ $# -gt 0 ]] || fail "usage: strict_server.sh MODEL [vllm serve flags]"
# The keys come from the environment, because any user can read a command line.
[[ ${VLLM_API_KEY-} =~ [^[:space:]] ]] || fail "set VLLM_API_KEY, which guards the routes"

export KVSCRUB_STRICT=on KVSCRUB_ON_NAN=recover KVSCRUB_RETENTION=${KVSCRUB_RETENTION:-5m}

# A plugin that vLLM does not load cannot stop the server. In strict mode, `info` then fails.
info=$(kvscrub info) || fail "kvscrub would not protect this server."$'\n'"$info"
[[ $info == *"KVSCRUB_ADMIN_KEY is set"* ]] || fail "set KVSCRUB_ADMIN_KEY, which guards the routes"

# VLLM_PLUGINS turns off every plugin that it does not list, so add the routes to the full list.
all_plugins=$(sed -n 's/^Full list VLLM_PLUGINS=//p' <<<"$info")
export VLLM_PLUGINS=${VLLM_PLUGINS:-${all_plugins:?}},kvscrub_routes

exec vllm serve "$@" --kv-offloading-size "${OFFLOAD_GIB:-16}"
