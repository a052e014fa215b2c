import os
import shutil

import numpy as np
import onnx
import pytest

import ortops
from ortops._files import load_model, to_proto
from tests.files.models import assert_close, contents, count, encoder, parse, run, save, tokens

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 90387606\n"


def relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = location
    path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"hello, world\n", "not an ONNX model"),
        (b"PK\x03\x04" + bytes(40), "PyTorch checkpoint"),
        (b"<!DOCTYPE html>", "HTML"),
        (onnx.numpy_helper.from_array(np.ones(3)).SerializeToString(), "not an ONNX model"),
    ],
)
def test_what_is_no_model_is_named(tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        load_model(tmp_path / "m.onnx")


def test_a_file_cut_anywhere_is_refused(tmp_path):
    whole = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }").SerializeToString()
    for length in range(1, len(whole)):
        (tmp_path / "m.onnx").write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            load_model(tmp_path / "m.onnx")


def test_what_is_no_file_is_named(tmp_path):
    (tmp_path / "link.onnx").symlink_to("gone")
    os.mkfifo(tmp_path / "pipe.onnx")
    causes = {"m.onnx": "no such file", "link.onnx": "link to a file that", "pipe.onnx": "regular", "": "folder"}
    for name, cause in causes.items():
        with pytest.raises((OSError, ValueError), match=cause):
            load_model(tmp_path / name)


@pytest.mark.parametrize(
    ("body", "cause"),
    [("y = Add(x, ghost)", "nothing produces 'ghost'"), ("a = Neg(y) y = Add(x, a)", "form a cycle")],
)
def test_a_graph_that_cannot_run_is_refused_and_nothing_is_logged(body, cause, caplog):
    with pytest.raises(ValueError, match=cause):
        load_model(parse(f"g (float[2] x) => (float[2] y) {{ {body} }}"))
    assert not caplog.records


def test_a_tensor_without_a_type_is_named():
    model = encoder()
    model.graph.initializer[-1].ClearField("data_type")
    with pytest.raises(ValueError, match="'wo' has no type"):
        load_model(model)


def test_a_name_that_is_not_text_is_refused():
    model = parse("g (float[2] x) => (float[2] y) { inner = Neg(x) y = Neg(inner) }")
    model = onnx.ModelProto.FromString(model.SerializeToString().replace(b"inner", b"inne\xff"))
    with pytest.raises(ValueError, match="corrupt"):
        ortops.lower(model)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data.unlink(), "is missing"),
        (lambda data: data.write_bytes(LFS_POINTER), "Git LFS pointer"),
        (lambda data: data.write_bytes(data.read_bytes()[:-1]), "is truncated"),
    ],
)
def test_damaged_external_data_is_named(tmp_path, damage, cause):
    path = save(encoder(), tmp_path / "m.onnx", external=True)
    damage(tmp_path / "m.onnx.data")
    with pytest.raises((OSError, ValueError), match=f"m.onnx.data.* {cause}"):
        load_model(path)


@pytest.mark.parametrize("location", ["{folder}/w", "../w", "sub/../../w", "..\\w", "C:\\w"])
def test_locations_outside_the_folder_are_refused(tmp_path, location):
    (tmp_path / "in/sub").mkdir(parents=True)
    path = save(encoder(), tmp_path / "in/m.onnx", external=True)
    shutil.move(tmp_path / "in/m.onnx.data", tmp_path / "w")
    relocate(path, location.format(folder=tmp_path))
    with pytest.raises(ValueError, match="is refused"):
        load_model(path)


def test_data_in_a_subfolder_with_a_hard_link_is_read(tmp_path):
    path = save(encoder(), tmp_path / "m.onnx", external=True)
    (tmp_path / "a..b").mkdir()
    os.link(tmp_path / "m.onnx.data", tmp_path / "a..b/w")
    relocate(path, "a..b/w")
    assert_close(run(to_proto(load_model(path)), tokens()), run(encoder(), tokens()))


@pytest.mark.parametrize("output", ["fast é.onnx", "snapshots/main/m.onnx"])
def test_a_hugging_face_cache_is_read_and_its_blobs_are_untouched(tmp_path, output):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/main"
    blobs.mkdir(), snapshot.mkdir(parents=True)
    save(encoder(), snapshot / "m.onnx", external=True)
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../../blobs/{number}")
    before = contents(blobs)
    ortops.fuse(snapshot / "m.onnx", tmp_path / output)
    assert contents(blobs) == before
    assert (snapshot / "m.onnx.data").is_symlink()
    assert_close(run(tmp_path / output, tokens()), run(encoder(), tokens()))


def test_a_proto_is_left_unchanged():
    model = encoder()
    before = model.SerializeToString()
    assert count(ortops.fuse(model)[0], "Attention") == 1
    loaded = load_model(model)
    loaded.graph.initializers["wq"].name = "renamed"
    assert "renamed" in {tensor.name for tensor in to_proto(loaded).graph.initializer}
    assert model.SerializeToString() == before


def test_a_proto_without_its_weights_is_refused(tmp_path):
    model = onnx.load(save(encoder(), tmp_path / "m.onnx", external=True), load_external_data=False)
    with pytest.raises(ValueError, match="pass the model's path"):
        ortops.fuse(model)


def test_other_arguments_are_refused():
    with pytest.raises(TypeError, match="ModelProto or a path, got bytes"):
        ortops.fuse(encoder().SerializeToString())
