#!/bin/sh
# All of Singularity.def's %post. It runs as root in a bare Debian 12.
set -eu
export DEBIAN_FRONTEND=noninteractive
apt-get update
apt-get install -y --no-install-recommends ca-certificates libgomp1 python3 python3-venv
rm -rf /var/lib/apt/lists/*
python3 -m venv /opt/venv
/opt/venv/bin/pip install --no-cache-dir -r /container/requirements.txt
# The image is read-only when it runs, so compile now.
/opt/venv/bin/python -m compileall -q /trojanscan /detector.py
