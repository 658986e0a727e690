#!/bin/sh
# find-python.sh                          print a Python that the pinned stack runs on, or else python3
# find-python.sh --check VERSION PYTHON   fail with advice unless PYTHON is at least VERSION
set -eu

is_at_least() {
    "$2" -c 'import sys; sys.exit(sys.version_info < tuple(map(int, sys.argv[1].split("."))))' "$1" 2>/dev/null
}

if [ "${1:-}" = --check ]; then
    is_at_least "$2" "$3" && exit
    echo "This needs Python $2 or later, and '$3' is older or missing. Name one: make ... PYTHON=/path/to/python" >&2
    exit 2
fi

for python in python3 python3.13 python3.12 python3.11; do
    if is_at_least 3.11 "$python"; then
        echo "$python"
        exit
    fi
done
echo python3
