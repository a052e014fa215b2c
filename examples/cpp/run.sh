#!/usr/bin/env bash
# Fuse attention.onnxtxt, then build and run run_model.cc in a folder: run.sh FOLDER
# Python only prepares the files. Any ONNX Runtime release can supply the headers and libonnxruntime.so instead.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1" && cd "$1"

python -c 'import onnx, sys; onnx.save(onnx.parser.parse_model(sys.stdin.read()), "model.onnx")' <"$here/attention.onnxtxt"
rm -f fast.onnx && ortops fuse model.onnx -o fast.onnx
cp "$(python -c 'import ortops; print(ortops.get_library_path())')" libortops.so
runtime=$(python -c 'import onnxruntime; print(onnxruntime.__path__[0])')
ln -sf "$runtime"/capi/libonnxruntime.so.1.* libonnxruntime.so.1
[[ -d include ]] || python "$here/../../cpp/cmake/fetch_headers.py" onnxruntime include

"${CXX:-g++}" -std=c++17 -isystem include/onnxruntime/core/session "$here/run_model.cc" libonnxruntime.so.1 \
  -Wl,-rpath,"$PWD" -o run_model
./run_model ./libortops.so fast.onnx
