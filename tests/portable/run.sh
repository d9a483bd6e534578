#!/bin/sh
# Takes the digits model to three other environments. They are kept between runs. Needs Node.
set -eu
cd "$(dirname "$0")/../.."
here=tests/portable root=build/portable files=build/portable/files
unset PYTHONPATH

install() {
    environment=$root/$1
    shift
    test -x "$environment/bin/pip" || "${PYTHON:-python3}" -m venv "$environment"
    "$environment/bin/pip" install --quiet --disable-pip-version-check "$@"
}

rm -rf $files
mkdir -p $files $root/web
.venv/bin/python -m tests.portable.prepare $files

install stock onnxruntime safetensors
$root/stock/bin/python $here/stock.py $files
.venv/bin/python -m tests.portable.judge $files/stock.safetensors

npm install --silent --no-audit --no-fund --prefix $root/web onnxruntime-web
cp $here/web.mjs $root/web
node $root/web/web.mjs $files
.venv/bin/python -m tests.portable.judge $files/web.safetensors

# Both builds of onnxruntime own the same files, so OpenVINO's goes in last.
install openvino --force-reinstall --no-deps build/wheel/*.whl
install openvino "$(ls build/wheel/*.whl)[examples]"
$root/openvino/bin/pip uninstall --quiet --yes onnxruntime
install openvino --force-reinstall --no-deps onnxruntime-openvino
install openvino onnxruntime-openvino
$root/openvino/bin/python -m tests.portable.on_openvino $files
$root/openvino/bin/python $here/fine_tune.py $files
