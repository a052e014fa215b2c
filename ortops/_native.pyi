from collections.abc import Callable, Sequence
from typing import Any

class Tensors:
    def __init__(self, empty: Callable[..., Any], device: Any, dtypes: dict[int, Any], /) -> None:
        """From `torch.empty`, the CPU device, and PyTorch's types by their numbers in ONNX."""

    def run(
        self, name: str, inputs: Sequence[Any], attributes: Sequence[Any], needed: int, unneeded: Any, threads: int, /
    ) -> list[Any]:
        """Run an operator. Inputs, which may be None, and attributes are in the signature's order.

        `unneeded` stands for each output whose bit is not set in `needed`.
        """

def check(
    name: str, inputs: Sequence[tuple[int, int, Sequence[int], Sequence[int]] | None], attributes: Sequence[Any], /
) -> None:
    """Raise what running it would. An input is (address, ONNX type, shape, strides), and any address may be 0."""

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
