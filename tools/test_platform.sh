#!/usr/bin/env bash
# Cross-build the wheel and test it with the platform's own Python and ONNX Runtime, under Wine or QEMU:
#   test_platform.sh windows|arm [PYTEST_ARGUMENT...]
# With arguments, it runs only the tests that they name. All that it fetches and builds stays in build/.
set -euo pipefail
cd "$(dirname "$0")/.."
. tools/common.sh
platform=$1
shift
folder=$PWD/build/$platform
prefix=$folder/python
version=$(python -c 'import sys; print("%d.%d" % sys.version_info[:2])')
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

# Each platform's `prepare` makes `emulated_python` work.
case $platform in
  windows)
    command -v clang++-19 >/dev/null || need clang++ "clang-19 lld-19"
    need x86_64-w64-mingw32-g++-posix g++-mingw-w64-x86-64-posix
    need wine "wine wine64"
    is_old_wine() { [[ $(wine --version 2>/dev/null) == wine-[89].* ]]; }
    ! is_old_wine || need mmdebstrap "mmdebstrap debian-archive-keyring"
    conda_platform=win-64 wheel_platform=win_amd64 toolchain=windows
    pip_platforms=(--platform win_amd64)
    processors=(host)
    tests=(tests/{cli,files,platforms,fusion,precision,unpadding} tests/compatibility/test_checkpoints.py
      tests/robustness/test_session_options.py)
    site_packages=$prefix/Lib/site-packages
    python_settings=(Python_INCLUDE_DIR="$prefix/include" Python_LIBRARY="$prefix/libs/python${version/./}.lib"
      PYTHON_MODULE_EXTENSION=.pyd)
    export WINEPREFIX=$folder/wine WINEDEBUG=-all
    export WINE_D3D_CONFIG=renderer=no3d # or, with no display, ONNX Runtime complains as it looks for GPUs
    # NumPy needs more of the C runtime than Wine's has, and Wine's C++ runtime crashes on top of Microsoft's.
    # Wine's debugger would turn a crash into exit status 0.
    export WINEDLLOVERRIDES="ucrtbase,msvcp140,msvcp140_1,vcruntime140,vcruntime140_1,propsys=n,b"
    WINEDLLOVERRIDES+=";mscoree,mshtml,winemenubuilder.exe,winedbg.exe="
    # Pipes, since Python refuses Wine's handles for some other kinds of stream.
    emulated_python() { true | wine "$prefix/python.exe" "$@" 2>&1 | cat; }
    prepare() {
      trap 'wineserver --kill || true' EXIT
      [[ -d $WINEPREFIX ]] || wine wineboot --init
      is_old_wine && [[ ! -f $prefix/propsys.dll ]] || return 0
      # ONNX Runtime imports VariantToString, which came with Wine 10.
      download_debian "$folder/wine-10" download libwine
      dpkg-deb --fsys-tarfile "$folder"/wine-10/libwine_*.deb |
        tar --extract --to-stdout --wildcards '*/x86_64-windows/propsys.dll' |
        sed 's/Wine builtin DLL/Wine 10 copy DLL/' >"$folder/propsys.dll" # Wine swaps a DLL with that mark for its own.
      mv "$folder/propsys.dll" "$prefix"
    }
    ;;
  arm)
    need aarch64-linux-gnu-g++ g++-aarch64-linux-gnu
    need qemu-aarch64 qemu-user
    conda_platform=linux-aarch64 wheel_platform=linux_aarch64 toolchain=aarch64
    pip_platforms=(--platform=manylinux{2014,_2_{24,26,27,28,34}}_aarch64)
    processors=(cortex-a53:neon neoverse-n1:neon_dot) # each with the tiles that it must choose
    tests=(tests/robustness/test_session_options.py)   # Python is slow here, and its files are those of any Linux
    site_packages=$prefix/lib/python$version/site-packages
    python_settings=(Python_INCLUDE_DIR="$prefix/include/python$version" PYTHON_MODULE_EXTENSION=.so)
    export QEMU_LD_PREFIX=$folder/root QEMU_CPU=neoverse-n1
    emulated_python() { "$prefix/bin/emulated-python" "$@"; }
    # Python takes this script for itself, so that its child processes are emulated too.
    prepare() {
      # QEMU looks for files here first. ONNX Runtime crashes on import if it reads an x86 machine's cpuinfo.
      mkdir -p "$QEMU_LD_PREFIX/proc"
      ln -sfn /usr/aarch64-linux-gnu/lib "$QEMU_LD_PREFIX/lib"
      local entry='processor\t: %d\nBogoMIPS\t: 50.00\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\n'
      entry+='CPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: 0xd03\nCPU revision\t: 4\n\n'
      # shellcheck disable=SC2046,SC2059 # the format is repeated for each number
      printf "$entry" $(seq 0 $(($(nproc --all) - 1))) >"$QEMU_LD_PREFIX/proc/cpuinfo"
      printf '#!/bin/sh\nQEMU_LD_PREFIX=%s exec %s -0 "$0" "%s" "$@"\n' "$QEMU_LD_PREFIX" "$(command -v qemu-aarch64)" \
        "$prefix/bin/python$version" >"$prefix/bin/emulated-python"
      chmod +x "$prefix/bin/emulated-python"
    }
    ;;
  *) fail "Expected windows or arm, got $platform." ;;
esac

step "Fetch Python $version and the dependencies"
if [[ ! $prefix/.ready -nt pyproject.toml ]]; then
  rm -rf "$prefix"
  python tools/create_python.py $conda_platform "$prefix"
  mapfile -t dependencies < <(python -c '
import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")')
  # pip reads markers by this machine, and so would leave out colorama, which pytest and tqdm need on Windows.
  python -m pip install --quiet --upgrade --only-binary :all: "${pip_platforms[@]}" --target "$site_packages" \
    "${dependencies[@]}" pip pytest hypothesis colorama
  touch "$prefix/.ready"
fi
prepare

step "Build the wheel, and install it"
rm -rf "$folder/wheel"
python -m pip wheel --quiet --no-build-isolation --no-deps --wheel-dir "$folder/wheel" . -Cbuild-dir="$folder/cmake" \
  -Cwheel.tags="cp${version/./}-cp${version/./}-$wheel_platform" \
  -Ccmake.define.CMAKE_TOOLCHAIN_FILE="$PWD/tools/toolchains/$toolchain.cmake" "${python_settings[@]/#/-Ccmake.define.}"
emulated_python -m pip install --quiet --no-index --no-deps --no-compile --force-reinstall --no-warn-script-location \
  "$folder"/wheel/*.whl
python -m compileall -qq "$site_packages/ortops"

# Away from the checkout, whose sources would be imported in place of the wheel.
rm -rf "$folder/suite"
mkdir "$folder/suite"
cp -r examples tests tools pyproject.toml "$folder/suite"
cd "$folder/suite"
run_tests() { emulated_python -m pytest -q -p no:cacheprovider -p tests.platforms.skipping "$@"; }
if (($#)); then
  run_tests "$@"
  exit
fi

step "Fuse MiniLM on this machine"
cp "$(python -c '
from huggingface_hub import hf_hub_download
print(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))')" model.onnx
options=(--unpad --precision int8 --require)
ortops fuse model.onnx -o from-host.onnx "${options[@]}"

step "Fuse it on $platform"
emulated_python -m ortops fuse model.onnx -o fast.onnx "${options[@]}"

for processor in "${processors[@]}"; do
  step "Run both files, and every operator, on $processor"
  export QEMU_CPU=${processor%:*}
  emulated_python -m ortops info | tee info.txt
  [[ $processor != *:* ]] || grep -q "^matmul  *${processor#*:}$" info.txt || fail "Expected the tiles ${processor#*:}."
  for fused in fast.onnx from-host.onnx; do
    emulated_python -m ortops verify model.onnx $fused --shape input_ids=2x8 --threads 2
  done
  emulated_python tools/check_installed.py
done

step "Run the tests"
run_tests "${tests[@]}"
