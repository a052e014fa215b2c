"""`attn_implementation="ortops"`. Only `register_with_transformers` imports transformers."""

import importlib.util
import re
import warnings


def register_with_transformers() -> None:
    """Let transformers models choose `attn_implementation="ortops"`. Safe to call twice."""
    if importlib.util.find_spec("transformers") is None:
        raise ModuleNotFoundError(
            'register_with_transformers needs transformers: pip install "transformers>=5"', name="transformers"
        )
    import transformers

    version = tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2]))
    if version < (4, 57):
        raise ImportError(
            f"register_with_transformers needs transformers 4.57 or later, found {transformers.__version__}; "
            "upgrade it, or export the model as it is and run `ortops fuse` on the file"
        )
    if version < (5, 0):
        warnings.warn(
            f"in transformers {transformers.__version__}, BERT, RoBERTa and other models that list their attention "
            'classes refuse attn_implementation="ortops" with a KeyError; for those, install transformers 5, or '
            "export the model as it is and run `ortops fuse` on the file",
            stacklevel=2,
        )

    from ortops.torch._transformers.attention import attention_forward
    from ortops.torch._transformers.masks import make_mask

    transformers.AttentionInterface.register("ortops", attention_forward)
    # Without a mask function of the same name, models pass no mask at all.
    transformers.AttentionMaskInterface.register("ortops", make_mask)
