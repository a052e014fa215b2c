import errno
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import ortops
from ortops._files import atomic_write, load_model, save_model, to_proto
from tests.files.models import assert_close, contents, count, encoder, parse, run, save, tokens

either_layout = pytest.mark.parametrize("external", [False, True], ids=["inline", "external"])


def assert_is_the_fused_encoder(path):
    onnx.checker.check_model(path, full_check=True)
    assert count(onnx.load(path), "Attention") == 1
    assert_close(run(path, tokens()), run(encoder(), tokens()))


@either_layout
def test_the_output_stands_alone_and_does_not_grow(tmp_path, external):
    (tmp_path / "in").mkdir(), (tmp_path / "où ça").mkdir()
    source, output = save(encoder(), tmp_path / "in/m.onnx", external), tmp_path / "où ça/fast é.onnx"
    before = contents(source.parent)
    ortops.fuse(source, output)
    first = contents(output.parent)
    returned, _ = ortops.fuse(source, output)
    assert contents(output.parent) == first
    assert len(first) == 1 + external
    assert returned == onnx.load(output, load_external_data=False)
    assert contents(source.parent) == before
    source.parent.rename(tmp_path / "moved")
    assert_is_the_fused_encoder(output)


@either_layout
def test_the_output_may_be_the_input(tmp_path, external):
    path = save(encoder(), tmp_path / "m.onnx", external)
    path.chmod(0o640)
    before, mode = contents(tmp_path), path.stat().st_mode
    ortops.fuse(path, path)
    once = contents(tmp_path)
    ortops.fuse(path, path)
    assert contents(tmp_path) == once == {**before, path: path.read_bytes()}
    assert path.stat().st_mode == mode
    assert_is_the_fused_encoder(path)


def test_the_data_file_of_the_input_is_never_written(tmp_path):
    save(encoder(), tmp_path / "fast.onnx", external=True).rename(tmp_path / "m.onnx")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="weights of the input"):
        ortops.fuse(tmp_path / "m.onnx", tmp_path / "fast.onnx.data")
    for _ in range(2):
        ortops.fuse(tmp_path / "m.onnx", tmp_path / "fast.onnx")
    assert before.items() <= contents(tmp_path).items()
    assert len(contents(tmp_path)) == 4
    assert_is_the_fused_encoder(tmp_path / "fast.onnx")


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_links_at_the_output_are_not_written_through(tmp_path, link):
    (tmp_path / "precious").write_bytes(b"keep")
    for name in ("fast.onnx", "fast.onnx.data"):
        link(tmp_path / "precious", tmp_path / name)
    ortops.fuse(save(encoder(), tmp_path / "m.onnx", external=True), tmp_path / "fast.onnx")
    assert (tmp_path / "precious").read_bytes() == b"keep"
    assert_is_the_fused_encoder(tmp_path / "fast.onnx")


def test_unwritable_outputs_are_named(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in {
        "none/m.onnx": "no folder",
        "": "is a folder",
        "new/": "is a folder",
        "pipe": "regular",
    }.items():
        with pytest.raises(OSError, match=f"cannot write .*{cause}"):
            ortops.fuse(encoder(), f"{tmp_path}/{name}")
    assert [path.name for path in tmp_path.iterdir()] == ["pipe"]


@either_layout
def test_a_full_disk_leaves_the_old_output(tmp_path, monkeypatch, external):
    ortops.fuse(save(encoder(seed=1), tmp_path / "old.onnx", external), tmp_path / "fast.onnx")
    source = save(encoder(), tmp_path / "m.onnx", external)
    before = contents(tmp_path)

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"cannot write .*fast\.onnx.*No space left"):
        ortops.fuse(source, tmp_path / "fast.onnx")
    assert contents(tmp_path) == before


def test_an_interrupted_write_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "file") as stream:
        stream.write(b"half")
        raise KeyboardInterrupt
    assert not contents(tmp_path)


@either_layout
def test_tensors_are_kept_wherever_they_are(tmp_path, external):
    numbers = ", ".join(map(str, range(300)))
    model = parse(
        f"""g (float[300] x, bool c) => (float[300] y, string[2] words) <string[2] words = {{"a", "b"}}> {{
            k = Constant<value = float[300] {{{numbers}}}>()
            a = Add(x, k)
            b = local.f(a)
            y = If(c) <then_branch = t () => (float[300] r) <float[300] inner = {{{numbers}}}> {{ r = Mul(b, inner) }},
                       else_branch = e () => (float[300] r) {{ r = Mul(b, w) }}>
        }}
        <domain: "local", opset_import: ["": 18]> f (x) => (y) {{
            k = Constant<value = float[300] {{{numbers}}}>()
            y = Sub(k, x)
        }}""",
        domains=', "local": 1',
        w=np.arange(300, 600, dtype=np.float32),
    )
    onnx.helper.set_model_props(model, {"licence": "none"})
    loaded = load_model(save(model, tmp_path / "m.onnx", external))
    assert (save_model(loaded, tmp_path / "out.onnx") is not None) == external
    assert to_proto(load_model(tmp_path / "out.onnx")) == to_proto(loaded)
    assert onnx.load(tmp_path / "out.onnx").metadata_props == model.metadata_props
    for condition in (True, False):
        feeds = {"x": np.ones(300, np.float32), "c": np.array(condition)}
        np.testing.assert_equal(run(tmp_path / "out.onnx", feeds), run(model, feeds))


@pytest.mark.large
def test_a_model_over_2_gb_is_streamed(tmp_path):
    rows, model = 9_000_000, encoder()
    table = next(tensor for tensor in model.graph.initializer if tensor.name == "table")
    extra = model.graph.initializer.add(name="extra", data_type=table.data_type)
    with (tmp_path / "weights").open("wb") as data:
        for number, tensor in enumerate((table, extra)):
            data.seek(number * rows * 128)
            data.write(tensor.raw_data)
            tensor.dims[:] = rows, 32
            tensor.raw_data = b""
            onnx.external_data_helper.set_external_data(tensor, "weights", number * rows * 128, rows * 128)
            tensor.ClearField("raw_data")
        data.truncate(2 * rows * 128)
    model.graph.node.append(onnx.helper.make_node("Gather", ["extra", "input_ids"], ["more"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("more", table.data_type, ["batch", "length", 32]))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())

    with pytest.raises(ValueError, match=r"over 2 GB.*`output`"):
        ortops.fuse(tmp_path / "m.onnx")
    # Less memory for data than one of the two tables needs.
    limited = "import resource, ortops; ortops.fuse; resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))"
    subprocess.run([sys.executable, "-c", f"{limited}; ortops.fuse('m.onnx', 'fast.onnx')"], cwd=tmp_path, check=True)
    assert count(onnx.load(tmp_path / "fast.onnx", load_external_data=False), "Attention") == 1
    assert_close(run(tmp_path / "fast.onnx", tokens())[:1], run(encoder(), tokens()))
    (tmp_path / "fast.onnx.data").unlink()
