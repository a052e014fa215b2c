#!/usr/bin/env bash
# Run a static x86-64 Linux program on an emulated Sapphire Rapids, which has AVX-VNNI, bfloat16 and AMX:
#   run.sh PROGRAM [ARGUMENT...]
# QEMU emulates none of these. The program sees the ORTOPS_* variables and no files. All that it prints goes to stdout.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
. "$here/../common.sh"
program=${1:?Usage: run.sh PROGRAM [ARGUMENT...]}
[[ $(uname -m) == x86_64 ]] || fail "This needs an x86-64 machine."
[[ $(readelf --program-headers "$program") == *"type is EXEC"* && $(readelf --dynamic "$program") != *NEEDED* ]] ||
  fail "$program: expected a program that was linked with -static."

bochs=$here/../../build/bochs
"$here/build.sh" "$bochs"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
strip "$program" -o "$scratch/program"
cd "$scratch"
# Bochs loads a file correctly only within one block of memory.
block_kib=8192
(($(stat --format=%s program) <= block_kib * 1024)) || fail "$program: larger than $block_kib KiB."

system_address=0x8000 words_address=0x80000 program_address=0x4000000
g++ -std=c++20 -O1 -Wall -Wextra -ffreestanding -fno-builtin -fno-exceptions -fno-stack-protector -fcf-protection=none \
  -fno-asynchronous-unwind-tables -mgeneral-regs-only -fno-pie -static -nostdlib -DWORDS=$words_address \
  -DPROGRAM=$program_address -Wl,--omagic,--no-warn-rwx-segments,--build-id=none,--oformat=binary,--entry=boot,-Ttext=$system_address \
  "$here/boot.S" "$here/system_calls.cc" -o system
# In place of a BIOS: a far jump to that address, in the last 16 bytes.
truncate --size=65520 rom
printf '\xEA\x00\x80\x00\x00' >>rom
truncate --size=65536 rom
truncate --size=2048 blank
mapfile -t variables < <(env | grep ^ORTOPS_)
printf '%s\0' "$@" "" "${variables[@]}" "" >words

cat >bochsrc <<END
cpu: model=sapphire_rapids, reset_on_triple_fault=0, ips=1000000000
memory: guest=1024, host=1024, block_size=$block_kib
romimage: file=rom
vgaromimage: file=blank
optramimage1: file=system, address=$system_address
optramimage2: file=words, address=$words_address
optramimage3: file=program, address=$program_address
port_e9_hack: enabled=1
display_library: nogui
log: log
panic: action=fatal
END
"$bochs/source/bochs" -q -f bochsrc </dev/null >output 2>errors || true
status=$(sed -n 's/^\[exit status \([0-9]*\)\]$/\1/p' output)
[[ -n $status ]] || fail "Bochs ended before the program did: $(cat output errors; tail -n 40 log)"
# Without the banner.
sed '1,/^=\+$/d; /^\[exit status/d' output
exit "$status"
