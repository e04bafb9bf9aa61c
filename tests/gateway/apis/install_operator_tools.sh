#!/bin/sh
# Installs LiteLLM's proxy and lm-eval for test_operator_tools.py, each in an environment of its
# own, since their pins agree neither with each other's nor with ours. One that is there is skipped.
set -eu

root=${XDG_CACHE_HOME:-$HOME/.cache}/burstgate-tests/tools
mkdir -p "$root"
cd "$root"

install() {
    [ -e "$1-$3.done" ] && return
    echo "Installing $1 $3 in $root" >&2
    rm -rf "$1" "$1"-*.done
    "${PYTHON:-python3}" -m venv "$1"
    "$1/bin/pip" install --quiet --no-compile --disable-pip-version-check "$1[$2]==$3"
    touch "$1-$3.done"
}

install litellm proxy 1.108.22
install lm-eval api 0.4.13
