"""Small random changes to a model. Some give another valid model, and most give a broken one."""

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

# Small, so that no valid result needs much memory.
INTEGERS = [-7, -2, -1, 0, 1, 2, 3, 4, 9]
FLOATS = [-np.inf, -3e38, -1e4, -2.0, -1.0, 0.0, 0.5, 1.0, 2.0, np.nan]
TYPES = [TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL]
TYPES += [TensorProto.UINT8, TensorProto.STRING, TensorProto.UNDEFINED]
KINDRED_OPERATORS = [
    ["Add", "Sub", "Mul", "Max", "Min", "Pow", "MatMul"],
    ["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"],
    ["And", "Or", "Xor"],
    ["Identity", "Neg", "Abs", "Not", "Tanh", "Softmax", "LogSoftmax", "Transpose", "Flatten", "Trilu", "Dropout"],
    ["Reshape", "Expand", "Tile", "Squeeze", "Unsqueeze", "Gather", "ReduceSum", "ReduceMax"],
    ["If", "Loop", "Einsum", "Concat", "Slice", "Split", "Cast", "Constant", "Range", "Where", "GridSample"],
]


def _values(model):
    return [*(value.name for value in model.graph.input), *(name for node in model.graph.node for name in node.output)]


def _node(model, random):
    return random.choice([node for node in model.graph.node if node.input])


def bypass_a_node(model, random):
    node = _node(model, random)
    for other in model.graph.node:
        other.input[:] = [node.input[0] if name in node.output else name for name in other.input]


def drop_a_node(model, random):
    model.graph.node.remove(_node(model, random))


def insert_a_node(model, random):
    node = _node(model, random)
    index, name = random.randrange(len(node.input)), f"new{len(model.graph.node)}"
    operator, arity = random.choice([*((op, 1) for op in KINDRED_OPERATORS[3]), ("Add", 2), ("Mul", 2), ("And", 2)])
    added = helper.make_node(operator, [node.input[index]] * arity, [name])
    node.input[index] = name
    model.graph.node.insert(list(model.graph.node).index(node), added)


def change_an_operator(model, random):
    node = _node(model, random)
    kin = next((kin for kin in KINDRED_OPERATORS if node.op_type in kin), None)
    node.op_type = random.choice(kin if kin and random.random() < 0.8 else random.choice(KINDRED_OPERATORS))


def rewire_an_input(model, random):
    node, values = _node(model, random), _values(model)
    earlier = values[: values.index(node.output[0])] if node.output else values
    node.input[random.randrange(len(node.input))] = random.choice(earlier[-8:])


def close_a_cycle(model, random):
    node = _node(model, random)
    node.input[0] = random.choice([*node.output, model.graph.output[0].name])


def swap_inputs(model, random):
    node = random.choice([node for node in model.graph.node if len(node.input) > 1])
    node.input[-2:] = node.input[-2:][::-1]


def change_an_arity(model, random):
    node = _node(model, random)
    names = random.choice([node.input, node.input, node.output])
    names[:] = random.choice([names[:-1], [*names, "extra" if names is node.output else names[0]], ["", *names[1:]]])


def expose_a_value(model, random):
    model.graph.output.add(name=random.choice(_node(model, random).output))


def change_an_attribute(model, random):
    node = random.choice([node for node in model.graph.node if node.attribute and node.op_type != "Constant"])
    old = random.choice(node.attribute)
    value = helper.get_attribute_value(old)
    if random.random() < 0.2:
        value = random.choice([None, None, 1, 0.5, "text", [0, 1]])
    elif old.type == AttributeProto.INTS:
        value = random.choice([random.sample(value, len(value))] * 3 + [value[1:], [*value, random.choice(INTEGERS)]])
    elif old.type == AttributeProto.STRING:
        value = random.choice([value[::-1], value[1:], bytes(random.sample(value, len(value)))])
    else:
        value = random.choice(TYPES if old.name == "to" else FLOATS if old.type == AttributeProto.FLOAT else INTEGERS)
    node.attribute.remove(old)
    if value not in (None, []):
        node.attribute.append(helper.make_attribute(old.name, value))


def _change_a_tensor(model, random, change):
    used = {name for node in model.graph.node for name in node.input}
    inline = (a.t for node in model.graph.node for a in node.attribute if a.type == AttributeProto.TENSOR)
    tensor = random.choice([*(tensor for tensor in model.graph.initializer if tensor.name in used), *inline])
    with np.errstate(all="ignore"):
        tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor).copy()), tensor.name))


def change_a_constant(model, random):
    def change(array):
        if array.size:
            number = random.choice(FLOATS if array.dtype.kind == "f" else INTEGERS)
            array.flat[random.randrange(array.size)] = np.array(number).astype(array.dtype)
        return array

    _change_a_tensor(model, random, change)


def reshape_a_constant(model, random):
    _change_a_tensor(model, random, lambda a: random.choice([a[None], a[..., None], a.ravel(), a.ravel()[1:], a.T]))


def retype_a_constant(model, random):
    _change_a_tensor(model, random, lambda array: array.astype(random.choice(["f4", "f8", "i4", "i8", "?"])))


def reshape_an_input(model, random):
    tensor = random.choice(model.graph.input).type.tensor_type
    axes, kind = tensor.shape.dim, random.randrange(6)
    if kind == 0:
        tensor.ClearField("shape")
    elif kind == 1 or not axes:
        axes.insert(0, onnx.TensorShapeProto.Dimension(dim_value=random.choice([1, 2])))
    elif kind == 2:
        del axes[0]
    else:
        random.choice(axes).dim_value = random.choice([0, 1, 1, 1, 2])


def retype_an_input(model, random):
    random.choice(model.graph.input).type.tensor_type.elem_type = random.choice(TYPES)


def change_the_opset(model, random):
    model.opset_import[0].version = random.choice([11, 13, 17, 18, 21, 23])


MUTATIONS = [
    *(bypass_a_node, insert_a_node, change_an_operator, rewire_an_input, swap_inputs, expose_a_value) * 2,
    *(change_an_attribute, change_a_constant) * 3,
    *(drop_a_node, close_a_cycle, change_an_arity, reshape_a_constant, retype_a_constant),
    *(reshape_an_input, reshape_an_input, retype_an_input, change_the_opset),
]
