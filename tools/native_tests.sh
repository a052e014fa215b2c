#!/usr/bin/env bash
# Build and run tests/native: native_tests.sh KIND quick|full [INSTRUCTION_SET]
# KIND is release, address, thread, emulate-x86_64 or emulate-aarch64.
# Naming an instruction set builds that one alone, in a third of the time.
set -euo pipefail
cd "$(dirname "$0")/.."
kind=$1 depth=$2 isa=${3:-}
name=${kind/#emulate/release}
[[ $name != release ]] || name=release-$(uname -m)
folder=build/$name${isa:+-$isa}
compiler=${CXX:-g++}

fail() { echo "$1" >&2; exit 1; }
need() { command -v "$1" >/dev/null || fail "'$1' was not found (Debian: apt install $2)."; }

build() {
  CXX=$compiler cmake -S . -B "$folder" -G Ninja --log-level=WARNING -DORTOPS_PYTHON=OFF -DORTOPS_NATIVE_TESTS=ON \
    -DORTOPS_ONLY_ISA="$isa" "$@"
  cmake --build "$folder" --target native_tests
}

build_sanitized() {
  need "$compiler" g++
  echo 'int main() {}' | "$compiler" -x c++ -fsanitize="$1" -o /dev/null - ||
    fail "$compiler has no runtime for -fsanitize=$1 (Debian: it comes with g++; for clang++, install libclang-rt-dev)."
  build -DCMAKE_CXX_FLAGS="-Og -g1 -fsanitize=$1 -fno-sanitize-recover=all"
}

# Many sanitizer runtimes fail as they start under the 32 bits of address randomization that recent kernels use.
# A container may not allow a process to turn it off.
run_sanitized() {
  local fixed_addresses=(setarch "$(uname -m)" --addr-no-randomize)
  "${fixed_addresses[@]}" true 2>/dev/null || fixed_addresses=()
  "${fixed_addresses[@]}" "$folder/native_tests" "$depth"
}

# With a cross compiler, unless this machine is of that architecture.
build_for() {
  if [[ $1 == "$(uname -m)" ]]; then
    need "$compiler" g++
    build -DCMAKE_BUILD_TYPE=Release
  else
    compiler=$1-linux-gnu-g++
    need "$compiler" "g++-${1/_/-}-linux-gnu"
    export QEMU_LD_PREFIX=/usr/$1-linux-gnu
    build -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR="$1"
  fi
}

case $kind in
  release)
    build_for "$(uname -m)"
    "$folder/native_tests" "$depth"
    ;;
  address)
    build_sanitized address,undefined,float-cast-overflow
    ASAN_OPTIONS=abort_on_error=1 UBSAN_OPTIONS=abort_on_error=1:print_stacktrace=1 run_sanitized
    ;;
  thread)
    build_sanitized thread
    TSAN_OPTIONS=halt_on_error=1:abort_on_error=1 run_sanitized
    ;;
  emulate-x86_64)
    need qemu-x86_64 qemu-user
    build_for x86_64
    for processor in Nehalem Haswell; do
      echo "As $processor:"
      qemu-x86_64 -cpu "$processor,check=off" "$folder/native_tests" "$depth"
    done
    ;;
  emulate-aarch64)
    need qemu-aarch64 qemu-user
    build_for aarch64
    echo "As Cortex-A53:"
    qemu-aarch64 -cpu cortex-a53 "$folder/native_tests" "$depth"
    echo "As Neoverse N1, which has dot products:"
    for family in linear feed_forward; do qemu-aarch64 -cpu neoverse-n1 "$folder/native_tests" "$depth" $family; done
    ;;
  *) fail "Unknown kind of build: $kind" ;;
esac
