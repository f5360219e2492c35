#!/usr/bin/env bash
# From a fresh clone, in a virtual environment that is made on first use:
#   ./run.sh train [ARGS]   install, then run `snn-trainer train ARGS`
#   ./run.sh test [ARGS]    install with the test extras, then run `pytest ARGS`
# PYTHON names the interpreter (python3), and VENV the environment (.venv).
set -euo pipefail
root=$(cd "$(dirname "$0")" && pwd)
venv=${VENV:-$root/.venv}
task=${1:-}
case $task in
  train) target=$root ;;
  test) target="$root[test]" ;;
  *) sed -n '2,5s/^# //p' "$0" >&2; exit 2 ;;
esac
shift

require_recent() {  # INTERPRETER ADVICE
  if ! "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    echo "snn_trainer needs Python 3.11 or later, but $1 is $("$1" --version 2>&1 | grep ^Python || echo missing). $2" >&2
    exit 1
  fi
}

if [ -x "$venv/bin/python" ]; then
  require_recent "$venv/bin/python" "Delete $venv, and it is made again."
else
  python=${PYTHON:-python3}
  require_recent "$python" "Name another: PYTHON=python3.12 $0 $task"
  # A half-made environment would pass for a whole one on the next run. A folder that was there already is not ours.
  [ -e "$venv" ] || trap 'rm -rf "$venv"' EXIT
  "$python" -m venv "$venv"
  trap - EXIT
fi
if ! cmp -s "$root/setup.cfg" "$venv/installed-for-$task"; then
  "$venv/bin/python" -m pip install --editable "$target"
  cp "$root/setup.cfg" "$venv/installed-for-$task"
fi

if [ "$task" = train ]; then
  exec "$venv/bin/snn-trainer" train "$@"
fi
cd "$root"
exec "$venv/bin/python" -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
