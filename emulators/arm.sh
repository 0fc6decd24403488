#!/usr/bin/env bash
# Usage: emulators/arm.sh FOLDER
# Writes FOLDER/python, an aarch64 Python under qemu that has numpy, ncnn and ONNX Runtime, and nothing of ours.
source "$(dirname "$0")/common.sh"

debian_packages qemu-user libc6-arm64-cross libgomp1-arm64-cross libstdc++6-arm64-cross
foreign_python linux-aarch64
rm -rf "$home/site" "$home/root"
foreign_wheels "$home/site" --no-deps --platform=manylinux{_2_28,_2_27,_2_26,2014}_aarch64 numpy ncnn onnxruntime

# qemu looks for every file under this root first. ONNX Runtime crashes on the host's x86 cpuinfo.
mkdir -p "$home/root/proc"
ln -s /usr/aarch64-linux-gnu/lib "$home/root/lib"
for ((core = 0; core < $(nproc --all); core++)); do
    printf '%s\t: %s\n' processor "$core" "CPU implementer" 0x41 "CPU architecture" 8 "CPU variant" 0x4 \
        "CPU part" 0xd0b "CPU revision" 1
    echo
done >"$home/root/proc/cpuinfo"

# The Cortex-A76 is the core of a Raspberry Pi 5, and computes in float16.
cat >"$home/python" <<'SCRIPT'
#!/bin/sh
home=$(cd "$(dirname "$0")" && pwd)
ulimit -c 0
unset PYTHONDONTWRITEBYTECODE
export PYTHONHOME="$home/py" PYTHONPATH="$home/site" OPENBLAS_CORETYPE=ARMV8 ORT_DISABLE_TELEMETRY=1
exec qemu-aarch64 -cpu cortex-a76 -L "$home/root" -0 "$0" "$home/py/bin/python3.11" "$@"
SCRIPT
chmod +x "$home/python"
