# Sourced by the other scripts. `prepare [EXTRAS]` makes .venv with the tested versions, if it
# is not up to date, and puts it first on PATH.

root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
# The tests start hundreds of processes, and each would compile the sources again.
unset PYTHONDONTWRITEBYTECODE

# Prints a Python of at least 3.MINOR: $PYTHON, one on PATH, or one that pyenv or uv has.
find_python() {
  local minor="$1" candidate
  for candidate in ${PYTHON:-} python3 python3.{11..15} python \
    "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python \
    "$HOME"/.local/share/uv/python/*/bin/python; do
    if "$candidate" -c "import sys; sys.exit(sys.version_info < (3, $minor))" 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "This needs Python 3.$minor or newer. Install it, or set PYTHON to its path." >&2
  return 1
}

prepare() {
  local extras="${1:-}" venv="$root/.venv" python wanted
  local stamp="$venv/installed-${extras:-base}"
  # The tests use only Tunix's model files. They need jaxtyping, which comes with Equinox.
  local tunix="google-tunix==0.1.7"
  wanted="$root $tunix $(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)"
  if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing into $venv; this takes a few minutes, once." >&2
    if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
      python="$(find_python 11)"
      "$python" -m venv --clear "$venv"
    fi
    "$venv/bin/python" -m pip install --quiet --constraint "$root/constraints.txt" \
      --editable "$root${extras:+[$extras]}"
    if [ "$extras" = dev ]; then
      "$venv/bin/python" -m pip install --quiet --no-deps "$tunix"
    fi
    echo "$wanted" >"$stamp"
  fi
  export PATH="$venv/bin:$PATH"
}
