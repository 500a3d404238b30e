#!/usr/bin/env bash
# What `tpu/slice setup` runs on each worker. The argument is a bucket to mount at ~/data.
set -euo pipefail
cd "$(dirname "$0")/.."

# A new machine is often still running its own first upgrade.
install_packages() {
  local attempt
  # apt has locks for its lists, its downloads and dpkg, and can itself wait only for the last.
  for attempt in {1..60}; do
    sudo apt-get -qq update &&
      sudo env DEBIAN_FRONTEND=noninteractive apt-get -qq install -y "$@" && return
    [ "$attempt" = 60 ] || sleep "${TPU_POLL_SECONDS:-10}"
  done
  echo "error: $* could not be installed. See apt's messages above, then run setup again." >&2
  exit 1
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

if [ ! -e .venv/bin/activate ]; then # venv writes this last, so a half-made one is made again.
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
