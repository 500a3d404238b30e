#!/usr/bin/env bash
# What `tpu/slice run`, `logs` and `stop` run on each worker. A job outlives the SSH connection.
set -euo pipefail
cd "$(dirname "$0")/.."
jobs=~/jaxdata-jobs
mkdir -p "$jobs"

is_running() {
  [ -e "$1/pid" ] && ! flock --nonblock --shared "$1/lock" true
}

start() {
  # gcloud repeats the command when a connection drops. That must not start the job again.
  [ ! -e "$job" ] || return 0
  if is_running "$jobs/latest"; then
    echo "error: a job is still running. See it with logs, or end it with stop." >&2
    exit 1
  fi
  mkdir "$job"
  : >"$job/log" # Or tail may look for it before the job has made it, and give up.
  ln -sfn "$job" "$jobs/latest"
  . .venv/bin/activate
  exec 9>"$job/lock"
  flock 9 # The job inherits the lock, and holds it until its last process ends.
  PYTHONUNBUFFERED=1 setsid bash -c '"${@:2}"; echo $? >"$1/status"' job "$job" "$@" \
    >>"$job/log" 2>&1 </dev/null 8>&- &
  echo $! >"$job/pid"
  exec 9>&-
}

follow() {
  [ -e "$job/pid" ] || { echo "error: no job has been run." >&2 && exit 1; }
  flock --shared "$job/lock" true &
  tail --lines="$1" --follow --sleep-interval=0.2 --pid=$! "$job/log" &
  wait
  [ -e "$job/status" ] || { echo "error: the job was stopped." >&2 && exit 1; }
  local status
  status="$(cat "$job/status")"
  exit $((status == 255 ? 1 : status)) # gcloud takes 255 for a dropped connection.
}

# jax.distributed takes SIGTERM for a notice of preemption, and goes on.
stop() {
  local signal
  for signal in TERM KILL; do
    is_running "$job" || return 0
    kill -s "$signal" -- "-$(cat "$job/pid")" 2>/dev/null || true
    flock --timeout "$1" --shared "$job/lock" true || true
  done
  if is_running "$job"; then
    echo "error: the job is still running. Find what is left of it with: fuser -v $job/lock" >&2
    exit 1
  fi
}

job="$jobs/latest"
case "$1" in
  run)
    job="$jobs/$2"
    # One at a time, so that a repeated command never finds a job that is half started.
    { flock 8; start "${@:3}"; } 8>"$jobs/starting"
    follow +1
    ;;
  logs) follow 100 ;;
  stop) stop "${2:-30}" ;;
esac
