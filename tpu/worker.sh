#!/usr/bin/env bash
# What `tpu/slice setup` runs on each worker. The argument is a bucket to mount at ~/data.
set -euo pipefail
cd "$(dirname "$0")/.."

# A new machine is often still running its own first upgrade.
install_packages() {
  local attempt
  for attempt in {1..60}; do # The timeout below does not cover the lock that update takes.
    sudo apt-get -qq update && break
    [ "$attempt" -lt 60 ] || exit 1
    sleep "${TPU_POLL_SECONDS:-10}"
  done
  sudo apt-get -o DPkg::Lock::Timeout=600 -qq install -y "$@"
}

install_gcsfuse() {
  local key=/usr/share/keyrings/gcsfuse.asc repository=https://packages.cloud.google.com/apt
  if ! grep -rqs gcsfuse- /etc/apt/sources.list.d; then
    sudo curl --fail --silent --show-error --output "$key" "$repository/doc/apt-key.gpg"
    echo "deb [signed-by=$key] $repository gcsfuse-$(. /etc/os-release && echo "$VERSION_CODENAME") main" |
      sudo tee /etc/apt/sources.list.d/gcsfuse.list >/dev/null
  fi
  install_packages gcsfuse
}

if [ ! -x .venv/bin/python ]; then
  install_packages python3.11 python3.11-venv
  python3.11 -m venv .venv
fi
.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[remote]' 'jax[tpu]'

if [ $# -gt 0 ]; then
  command -v gcsfuse >/dev/null || install_gcsfuse
  mkdir -p ~/data
  # Read-only data does not change, so names and sizes can be cached without limit.
  mountpoint -q ~/data || gcsfuse -o ro --implicit-dirs --metadata-cache-ttl-secs=-1 \
    --stat-cache-max-size-mb=-1 --kernel-list-cache-ttl-secs=-1 "$1" ~/data
fi
