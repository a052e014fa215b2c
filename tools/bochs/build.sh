#!/usr/bin/env bash
# Build Bochs from Debian 13's source into FOLDER, once. Debian's own program is of no use here, since Bochs 3.0
# has the faults that are mended below.
set -euo pipefail
. "$(dirname "$0")/../common.sh"
folder=$(realpath -m "$1")
[[ ! -x $folder/source/bochs ]] || exit 0

download_debian "$folder" source bochs
rm -rf "$folder/source"
mkdir "$folder/source"
cd "$folder/source"
tar --extract --strip-components=1 --file ../bochs_3.0*.orig.tar.*

# Signed bytes were multiplied as unsigned ones.
sed -i 's/Bit32s(\([xy]byte\[.\]\))/Bit32s(Bit8s(\1))/g' cpu/avx/amx.cc
# XSAVE and STTILECFG swapped rows and columns, XSAVE kept half of the rows, and took used tiles for unused.
sed -i -e '/tilecfg.vmm16u(8+n) /s/\.rows;/.bytes_per_row;/' -e '/tilecfg.vmmubyte(48+n) /s/\.bytes_per_row;/.rows;/' \
  -e 's/row < BX_TILE_REGISTERS/row < BX_TILE_MAX_ROWS/' -e 's/tile_use_tracker == 0/tile_use_tracker != 0/' cpu/xsave.cc
# The upper half of VCVTNE2PS2BF16 was read from beyond its source.
sed -i 's/bfloat16(op1.vmm32u(n))/bfloat16(op1.vmm32u(n - DWORD_ELEMENTS(len)))/' cpu/avx/avx512_bf16.cc

echo "Building Bochs, which takes a few minutes." >&2
{
  CXXFLAGS="-O1 -w" sh ./configure --with-nogui --enable-x86-64 --enable-avx --enable-evex --enable-amx \
    --enable-all-optimizations --disable-cdrom --disable-readline --disable-docbook --disable-assert-checks &&
    make --jobs="${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" bochs
} >../build.log 2>&1 || fail "Bochs could not be built: see $folder/build.log."
