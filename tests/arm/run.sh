#!/usr/bin/env bash
# Runs the CPU kernels on an emulated ARM processor, and compares their bits with this x86 machine's.
# It needs Debian 12 and its qemu-user-static, but not root. Its argument is the native Python.
set -euo pipefail
native=$1 arm=$PWD/out/arm

if [ ! -e "$arm/ready" ]; then
    mkdir -p "$arm"/{lists,archives}/partial
    touch "$arm/status"
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
        -o "Dir::State::Lists=$arm/lists" -o "Dir::State::status=$arm/status"
        -o "Dir::Cache=$arm" -o "Dir::Cache::Archives=$arm/archives")
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends python3.11 libstdc++6
    for package in "$arm"/archives/*.deb; do dpkg -x "$package" "$arm/root"; done
    # Later ARM wheels of torch bring gigabytes of CUDA.
    "$native" -m pip install -q --no-compile --upgrade --target "$arm/site" --only-binary=:all: --python-version 3.11 \
        --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
        --no-deps torch==2.10.0 llvmlite numpy sympy mpmath networkx jinja2 markupsafe filelock fsspec typing-extensions \
        pytest pluggy iniconfig packaging pygments
    touch "$arm/ready"
fi

"$native" -m tests.arm.digests >"$arm/x86.txt"
PYTHONPATH=src:$arm/site qemu-aarch64-static -cpu neoverse-n1 -L "$arm/root" "$arm/root/usr/bin/python3.11" \
    -m tests.arm.digests | tee "$arm/arm.txt"
diff "$arm/x86.txt" "$arm/arm.txt"
echo "All $(wc -l <"$arm/arm.txt") runs have the same bits on ARM as on x86."
