# Sourced by the other scripts. `prepare [EXTRAS]` makes .venv with the tested versions, if it
# is not up to date, and puts it first on PATH.

root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"

find_python() {
  local candidate
  for candidate in ${PYTHON:-python3 python3.11 python3.12 python3.13 python}; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "jaxdata needs Python 3.11 or newer. Install it, or set PYTHON to its path." >&2
  return 1
}

prepare() {
  local extras="${1:-}" venv="$root/.venv" python wanted
  local stamp="$venv/installed-${extras:-base}"
  wanted="$root $(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)"
  if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing into $venv; this takes a few minutes, once." >&2
    if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
      python="$(find_python)"
      "$python" -m venv --clear "$venv"
    fi
    "$venv/bin/python" -m pip install --quiet --constraint "$root/constraints.txt" \
      --editable "$root${extras:+[$extras]}"
    echo "$wanted" >"$stamp"
  fi
  export PATH="$venv/bin:$PATH"
}
