#!/usr/bin/env bash
# Install the last commit in every way that we promise, each into an empty environment: check_install.sh [PYTHON...]
# The wheel goes to the first Python with the oldest dependencies, and the git URL to the last with the newest.
# Every build is real, so install ccache. The sdist and the manylinux wheel are left in dist/.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
oldest=${1:-python} newest=${*: -1}
(($#)) || newest=python
# Tests that open sessions and need no PyTorch.
session_tests=(tests/files/test_lower.py tests/fusion/test_{attention,softmax}.py)

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export TMPDIR=$scratch PIP_DISABLE_PIP_VERSION_CHECK=1
if command -v ccache >/dev/null; then
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$scratch
fi

step() { printf '\n== %s\n' "$1"; }
fail() { echo "$1" >&2; exit 1; }
create() { "$2" -m venv --without-pip "$1"; }
install() { python -m pip --python "$1/bin/python" install --quiet --no-compile "${@:2}"; }
library_of() { "$1/bin/python" -c 'import ortops; print(ortops.get_library_path())'; }
check() { "$1/bin/python" "$checkout/tools/check_installed.py"; }
test_sessions() {
  install "$1" pytest hypothesis
  (cd source && "$scratch/$1/bin/python" -m pytest -q "${session_tests[@]}")
}
# refuses TEXT COMMAND...
refuses() {
  ! "${@:2}" >refusal 2>&1 || fail "Expected a refusal from: ${*:2}"
  grep -F "$1" refusal || fail "Expected '$1' in: $(cat refusal)"
}

step "Build the sdist, and the wheel from it"
git clone --quiet "$checkout" source
python -m build --quiet --sdist --no-isolation --outdir dist source
"$oldest" -m venv --without-pip builder
python -m pip --python builder/bin/python wheel --quiet --no-deps --no-cache-dir --wheel-dir built dist/*.tar.gz
auditwheel repair --wheel-dir dist built/*.whl
mkdir -p "$checkout/dist" && cp dist/* "$checkout/dist"

step "The wheel, with the oldest release series of each dependency"
python -c 'import tomllib; print(*tomllib.load(open("source/pyproject.toml", "rb"))["project"]["dependencies"])' |
  tr ' ' '\n' | sed -E 's/>=([0-9.]+).*/==\1.*/' >oldest.txt
create from-wheel "$oldest"
install from-wheel dist/*.whl --constraint oldest.txt
check from-wheel
library=$(library_of from-wheel)
symbols=$(nm --dynamic --defined-only --just-symbols "$library")
[[ $symbols == RegisterCustomOps ]] || fail "The library should export RegisterCustomOps alone, not: $symbols"
test_sessions from-wheel

step "Python started in a checkout"
(cd source && "$scratch/from-wheel/bin/python" -c "
import runpy; runpy.run_path('tools/check_installed.py', run_name='__main__')")

step "An older ONNX Runtime is refused, by the package and by the library"
install from-wheel --no-deps 'onnxruntime==1.23.*' 2>/dev/null
refuses "needs onnxruntime 1.24" from-wheel/bin/python -c 'import ortops; ortops.register()'
refuses "needs ONNX Runtime 1.24" from-wheel/bin/python -c \
  "import onnxruntime; onnxruntime.SessionOptions().register_custom_ops_library('$library')"

step "The git URL, with the newest dependencies; then with the wheel's library"
create from-git "$newest"
install from-git "git+file://$scratch/source"
check from-git
cp "$library" "$(library_of from-git)"
check from-git
test_sessions from-git

step "The sdist"
create from-sdist "$oldest"
install from-sdist dist/*.tar.gz
check from-sdist

step "Offline: no index, given headers, and nothing that could fetch them"
python source/cpp/cmake/fetch_headers.py highway headers/highway
python source/cpp/cmake/fetch_headers.py onnxruntime headers/onnxruntime
install from-sdist scikit-build-core pybind11
offline=(install from-sdist --no-index --no-build-isolation --no-deps --force-reinstall ./source)
refuses HIGHWAY_INCLUDE_DIR "${offline[@]}" -Ccmake.define.CMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF
rm -rf source/build
quickly=(-Ccmake.build-type=None -Ccmake.define.ORTOPS_ONLY_ISA="$([[ $(uname -m) != x86_64 ]] || echo baseline)")
HIGHWAY_INCLUDE_DIR=$scratch/headers/highway ONNXRUNTIME_INCLUDE_DIR=$scratch/headers/onnxruntime \
  "${offline[@]}" "${quickly[@]}"
check from-sdist

step "A missing compiler is named"
rm -rf source/build
CXX=no-such-compiler refuses "needs a C++20 compiler" "${offline[@]}"

step "Every way of installing works"
