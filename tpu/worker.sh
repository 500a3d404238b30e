#!/usr/bin/env bash
# What `tpu/slice setup` runs on each worker. The argument is a bucket to mount at ~/data.
set -euo pipefail
cd "$(dirname "$0")/.."

install_packages() {
  # A new machine is often still running its own first upgrade.
  sudo apt-get -o DPkg::Lock::Timeout=600 -qq update
  sudo apt-get -o DPkg::Lock::Timeout=600 -qq install -y "$@"
}

if [ ! -x .venv/bin/python ]; then
  install_packages python3.11 python3.11-venv
  python3.11 -m venv .venv
fi
.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[remote]' 'jax[tpu]'

if [ $# -gt 0 ]; then
  command -v gcsfuse >/dev/null || {
    echo "error: gcsfuse is not on this runtime. Install it, or read gs:// paths directly." >&2
    exit 1
  }
  mkdir -p ~/data
  # Read-only data does not change, so names and sizes can be cached without limit.
  mountpoint -q ~/data || gcsfuse -o ro --implicit-dirs --metadata-cache-ttl-secs=-1 \
    --stat-cache-max-size-mb=-1 --kernel-list-cache-ttl-secs=-1 "$1" ~/data
fi
