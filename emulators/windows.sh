#!/usr/bin/env bash
# Usage: emulators/windows.sh FOLDER
# Writes FOLDER/python, a Windows Python under Wine that has the project's dependencies, ONNX Runtime and ncnn.
source "$(dirname "$0")/common.sh"

debian_packages wine wine64 binutils-mingw-w64-x86-64
foreign_python win-64
rm -rf "$home"/py/{bin,lib} "$home/prefix" # Linux made these two, and Windows would confuse `lib` with `Lib`.

site=$home/py/Lib/site-packages
# pip still evaluates markers for this machine. So torch comes without its dependencies, which would include CUDA,
# and those that it needs are listed, as is colorama, which pytest needs only on Windows.
foreign_wheels "$site" --platform win_amd64 --no-deps torch ncnn pnnx
mapfile -t dependencies < <("$PYTHON" - <<'LIST'
import pathlib, tomllib

project = tomllib.loads(pathlib.Path("pyproject.toml").read_text())["project"]
wanted = project["dependencies"] + project["optional-dependencies"]["onnxruntime"]
print(*(line for line in wanted if not line.startswith("torch")), sep="\n")
LIST
)
foreign_wheels "$site" --platform win_amd64 "${dependencies[@]}" \
    pytest-xdist colorama fsspec networkx setuptools sympy typing-extensions

# numpy needs conda's C runtime, since Wine 8's lacks crealf. Intel's OpenMP aborts unless affinity is off.
cat >"$home/wine" <<'SCRIPT'
#!/usr/bin/env bash
set -o pipefail
home=$(cd "$(dirname "$0")" && pwd)
folder="Z:${home//\//\\}\\py"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE OPENBLAS_CORETYPE OPENBLAS_L2_SIZE
export WINEPREFIX="$home/prefix" WINEPATH="$folder;$folder\\Library\\bin" WINEDEBUG=-all LC_ALL=C.UTF-8
export WINEDLLOVERRIDES='mscoree,mshtml=;ucrtbase=n,b' KMP_AFFINITY=disabled
# Python under Wine cannot start on a terminal or a file of the host's, so it gets a pipe.
wine "$@" </dev/null 2>&1 | cat
SCRIPT
cat >"$home/python.new" <<'SCRIPT'
#!/bin/sh
home=$(dirname "$0")
exec "$home/wine" "$home/py/python.exe" "$@"
SCRIPT
chmod +x "$home/wine" "$home/python.new"
"$home/wine" wineboot --init >/dev/null
"$home/wine" winecfg -v win10 >/dev/null

# Wheels written in Rust take their random numbers from a library that Wine 8 lacks. This one passes the call on.
printf '%s\n' 'LIBRARY bcryptprimitives.dll' EXPORTS 'ProcessPrng = advapi32.SystemFunction036' >"$home/random.def"
x86_64-w64-mingw32-ld --shared --entry 0 --output "$home/prefix/drive_c/windows/system32/bcryptprimitives.dll" \
    "$home/random.def"
mv "$home/python.new" "$home/python" # Last, since make takes it for the sign of a finished set-up.
