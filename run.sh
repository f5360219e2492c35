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

[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
if ! cmp -s "$root/setup.cfg" "$venv/installed-for-$task"; then
  "$venv/bin/python" -m pip install --editable "$target"
  cp "$root/setup.cfg" "$venv/installed-for-$task"
fi

if [ "$task" = train ]; then
  exec "$venv/bin/snn-trainer" train "$@"
fi
cd "$root"
exec "$venv/bin/python" -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
