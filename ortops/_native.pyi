from collections.abc import Callable, Sequence
from typing import Any

def run(
    name: str,
    inputs: Sequence[tuple[int, int, Sequence[int], Sequence[int]] | None],
    attributes: Sequence[Any],
    allocate: Callable[[int, int, list[int]], int] | None,
    threads: int,
    /,
) -> None:
    """Run an operator. An input is (address, ONNX type, shape, strides); attributes are in the signature's order.

    `allocate(output index, ONNX type, shape)` returns the address of contiguous memory. Without it the call is only
    checked, and any address may be 0.
    """

def signatures() -> dict[str, tuple[list[str], list[str], dict[str, Any]]]:
    """The inputs, outputs and default attributes of each operator, as the kernels know them."""

def later_fields(name: str, /) -> dict[str, int]:
    """The inputs and attributes of an operator that came after revision 1, and the revision of each."""

def use_parallel_for(address: int, /) -> None:
    """Take threads from the `torch_parallel_for` at this address."""

def release_free_memory() -> None:
    """Hand freed heap memory back to the system."""

def instruction_set() -> str: ...
def instruction_sets() -> list[str]:
    """All that this machine can run, slowest first."""

def tile_set() -> str: ...
def tile_sets() -> list[str]:
    """The matrix tiles that this machine can run, slowest first."""

def choose_instruction_set() -> None:
    """Read ORTOPS_ISA and ORTOPS_MATMUL again."""
