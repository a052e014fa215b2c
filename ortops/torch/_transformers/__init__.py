"""`attn_implementation="ortops"`. Only `register_with_transformers` imports transformers."""

import importlib.util


def register_with_transformers() -> None:
    """Let transformers models choose `attn_implementation="ortops"`. Safe to call twice."""
    if importlib.util.find_spec("transformers") is None:
        raise ModuleNotFoundError(
            'register_with_transformers needs transformers: pip install "transformers>=5"', name="transformers"
        )
    import transformers

    if int(transformers.__version__.split(".")[0]) < 5:
        raise ImportError(f"register_with_transformers needs transformers 5 or later, found {transformers.__version__}")

    from ortops.torch._transformers.attention import attention_forward
    from ortops.torch._transformers.masks import make_mask

    transformers.AttentionInterface.register("ortops", attention_forward)
    # Without a mask function of the same name, models pass no mask at all.
    transformers.AttentionMaskInterface.register("ortops", make_mask)
