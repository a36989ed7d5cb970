"""TensorFlow reads what we write, and we read what it writes."""

import os

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import eagerly as eg
from checkpoint_samples import assert_holds, assert_same_bits, every_kind
from eagerly import errors
from eagerly.checkpoint import Manager, load, restore, save
from support import T0, T1, T2

W = np.arange(1, 9, dtype=np.float32).reshape(4, 2)
SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"


def read_by_tensorflow(path):
    reader = tf.train.load_checkpoint(str(path))
    return {
        name: tf.raw_ops.RestoreV2(
            prefix=tf.train.latest_checkpoint(path) if os.path.isdir(path) else str(path),
            tensor_names=[name],
            shape_and_slices=[""],
            dtypes=[dtype],
        )[0].numpy()
        for name, dtype in reader.get_variable_to_dtype_map().items()
    }


def write_by_tensorflow(version, path, *entries):
    """Each entry is a name, a slice in TensorFlow's notation or "", and an array."""
    names, slices, arrays = map(list, zip(*entries, strict=True))
    tensors = [tf.constant(array, tf.string if getattr(array, "dtype", 0) == np.object_ else None) for array in arrays]
    if version == 1:
        tf.raw_ops.SaveSlices(filename=str(path), tensor_names=names, shapes_and_slices=slices, data=tensors)
    else:
        tf.raw_ops.SaveV2(prefix=str(path), tensor_names=names, shape_and_slices=slices, tensors=tensors)


def test_tensorflow_reads_every_dtype_also_after_a_save_over_the_prefix(tmp_path):
    for arrays in ({"old": W}, every_kind(), {"new": W}):
        assert_holds(read_by_tensorflow(save(tmp_path / "m", arrays)), arrays)


def test_we_read_every_dtype(tmp_path):
    write_by_tensorflow(2, tmp_path / "m", *((name, "", array) for name, array in every_kind().items()))
    assert_holds(load(tmp_path / "m"), every_kind())


def test_we_read_every_dtype_of_v1(tmp_path):
    kinds = [
        "int8",
        "int16",
        "int32",
        "int64",
        "uint8",
        "uint16",
        "float16",
        "float32",
        "float64",
        "complex64",
        "complex128",
    ]
    arrays = {kind: np.arange(-3, 3).reshape(2, 3).astype(kind) for kind in kinds}
    arrays |= {name: every_kind()[name] for name in ("bool", "strings", "one string", "scalar", "empty")}
    write_by_tensorflow(1, tmp_path / "m", *((name, "", array) for name, array in arrays.items()))
    assert_holds(load(tmp_path / "m"), arrays)


def test_an_index_of_many_blocks_works_both_ways(tmp_path):
    arrays = {f"{n:05}{'x' * 60}": np.array([n]) for n in range(10_000)}
    write_by_tensorflow(2, tmp_path / "theirs", *((name, "", array) for name, array in arrays.items()))
    assert_holds(load(tmp_path / "theirs"), arrays)
    reader = tf.train.load_checkpoint(save(tmp_path / "ours", arrays))
    assert_holds({name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}, arrays)


@pytest.mark.parametrize("version", [1, 2])
def test_a_tensor_saved_in_row_slices_reads_whole(tmp_path, version):
    entries = [("w", "4 2 0,2:-", W[:2]), ("w", "4 2 2,2:-", W[2:]), ("b", "", np.int64(7))]
    write_by_tensorflow(version, tmp_path / "m", *entries)
    found = load(tmp_path / "m")
    assert (found.shapes, found.dtypes) == ({"w": (4, 2), "b": ()}, {"w": eg.float32, "b": eg.int64})
    assert_holds(found, {"w": W, "b": np.int64(7)})


@pytest.mark.parametrize("version", [1, 2])
def test_a_tensor_sliced_on_several_axes_reads_whole(tmp_path, version):
    big = np.arange(9000 * 3, dtype=np.int32).reshape(9000, 3)
    boxes = {"0,64:-": big[:64], "64,8936:0,1": big[64:, :1], "64,8936:1,2": big[64:, 1:]}
    write_by_tensorflow(version, tmp_path / "m", *(("w", f"9000 3 {box}", part) for box, part in boxes.items()))
    assert_same_bits(load(tmp_path / "m")["w"], big)


@pytest.mark.parametrize("version", [1, 2])
def test_a_flipped_byte_is_data_loss(tmp_path, version):
    write_by_tensorflow(version, tmp_path / "m", ("w", "", W))
    (path,) = set(tmp_path.iterdir()) - {tmp_path / "m.index"}
    path.write_bytes(path.read_bytes().replace(W[3].tobytes(), W[2].tobytes()))
    with pytest.raises(errors.DataLossError, match=str(path)):
        load(tmp_path / "m")["w"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_sharded_saver_of_partitioned_variables_is_read_after_its_directory_moved(tmp_path, version):
    v1 = tf.compat.v1
    (tmp_path / "old").mkdir()
    with tf.Graph().as_default():
        parts = []
        for number in range(2):
            with tf.device(f"/cpu:{number}"):
                parts.append(v1.Variable(W[2 * number : 2 * number + 2], name=f"w/part_{number}"))
            parts[-1]._set_save_slice_info(v1.Variable.SaveSliceInfo("w", [4, 2], [2 * number, 0], [2, 2]))
        saver = v1.train.Saver(parts, sharded=True, write_version=version)
        with v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
            session.run(v1.global_variables_initializer())
            saver.save(session, f"{tmp_path}/old/model.ckpt", global_step=12)
    moved = (tmp_path / "old").rename(tmp_path / "new [1]")
    _, last = sorted(moved.glob("*-of-00002"))
    for path in (moved, moved / "model.ckpt-12", moved / "model.ckpt-12.meta", last):
        assert_holds(load(path), {"w": W})
    w = eg.Variable(W * 0)
    assert Manager(moved).restore({"w": w}) == Manager(moved).restore({"w": w}, step=12) == 12
    assert_same_bits(w.numpy(), W)
    last.unlink()
    with pytest.raises(errors.NotFoundError, match="00001-of-00002"):
        load(moved)["w"]


@pytest.mark.parametrize("dtype", [np.float32, np.int64, ml_dtypes.bfloat16])
def test_tensorflow_reads_a_sharded_variable_that_workers_wrote(ctx, tmp_path, dtype):
    arrays = {"w": np.arange(27_000).reshape(-1, 2).astype(dtype), "né": W.astype(dtype)}
    state = {name: eg.ShardedVariable(array.shape, [T0, T1, T2], init=array) for name, array in arrays.items()}
    assert_holds(read_by_tensorflow(save(tmp_path / "m", state, shared=True)), arrays)


def test_column_slices_restore_into_a_sharded_variable(ctx, tmp_path):
    write_by_tensorflow(2, tmp_path / "m", ("w", "4 2 -:0,1", W[:, :1]), ("w", "4 2 -:1,1", W[:, 1:]))
    table = eg.ShardedVariable(W.shape, [T0, T1, T2])
    restore(tmp_path / "m", {"w": table}, shared=True)
    assert_same_bits(np.concatenate([shard.numpy() for shard in table.shards]), W)


def module():
    net = tf.Module()
    net.w, net.layers = tf.Variable(W), [tf.Variable(W.astype(ml_dtypes.bfloat16))]
    return net


def test_object_based_names_restore_by_their_path(tmp_path):
    iterator = iter(tf.data.Dataset.range(5))
    tf.train.CheckpointManager(tf.train.Checkpoint(net=module(), data=iterator), tmp_path, 1).save()
    found = load(tmp_path)
    theirs = tf.train.load_checkpoint(tmp_path)
    assert_holds(
        found, {name: theirs.get_tensor(name) for name, _ in tf.train.list_variables(tmp_path) if "ITER" not in name}
    )
    with pytest.raises(errors.UnimplementedError, match="is variant"):
        found["data/.ATTRIBUTES/ITERATOR_STATE"]
    w, first = eg.Variable(W * 0), eg.Variable(np.zeros((4, 2), ml_dtypes.bfloat16))
    restore(tmp_path, {"net": {"w": w, "layers": [first]}})
    assert w.numpy().tolist() == first.numpy().tolist() == W.tolist()


def test_a_saved_model_is_read(tmp_path):
    tf.saved_model.save(module(), str(tmp_path))
    for path in (tmp_path, tmp_path / "saved_model.pb", tmp_path / "variables"):
        assert_same_bits(load(path)["w" + SUFFIX], W)


def test_quantized_tensors_read_as_their_integers(tmp_path):
    tensor = tf.constant([-1, 2], tf.qint8)
    tf.raw_ops.SaveV2(prefix=str(tmp_path / "m"), tensor_names=["q"], shape_and_slices=[""], tensors=[tensor])
    assert_same_bits(load(tmp_path / "m")["q"], np.int8([-1, 2]))


def test_tensorflow_finds_a_managers_latest_checkpoint(tmp_path):
    for step in (1, 2, 3):
        Manager(tmp_path, keep=2).save(step, {"step": step})
    assert_holds(read_by_tensorflow(str(tmp_path)), {"step": np.int64(3)})
    assert len(tf.train.get_checkpoint_state(tmp_path).all_model_checkpoint_paths) == 2
