"""Reading and writing model files. Bad input raises `ValueError` or `OSError` with a one-line message."""

from ortops._files.atomic import atomic_write
from ortops._files.reading import load_model
from ortops._files.writing import check_writable, save_model, to_proto

__all__ = ["atomic_write", "check_writable", "load_model", "save_model", "to_proto"]
