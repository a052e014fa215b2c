"""A language model's files with a cache, for each engine that generates."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks import engines
from benchmarks.serving.preparing import Files, write_matmul_n_bits, write_quantize_dynamic


class DecoderFiles(Files):
    def genai(self, precision: str) -> Path:
        def write(path: Path) -> None:
            from huggingface_hub.constants import HF_HUB_CACHE

            builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", self.model.repository]
            options = ["-p", precision, "-e", "cpu", "-c", HF_HUB_CACHE, "--extra_options", "hf_token=false"]
            environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
            command = [*builder, "-o", str(path.parent), *options]
            subprocess.run(command, check=True, capture_output=True, env=environment)

        return self.kept(f"genai-{precision}", write)

    def genai_quantize_dynamic(self) -> Path:
        return self.kept("genai-quantize-dynamic", lambda path: write_quantize_dynamic(self.genai("fp32"), path))

    def with_cache(self) -> Path:
        """By plain `torch.onnx.export`, with the names that the builder gives."""

        def write(path: Path) -> None:
            import torch
            import transformers

            class Step(torch.nn.Module):
                def __init__(self, network: Any) -> None:
                    super().__init__()
                    self.network = network

                def forward(self, tokens: Any, mask: Any, past: list[Any]) -> Any:
                    cache: Any = transformers.DynamicCache(zip(past[0::2], past[1::2], strict=True))
                    logits = self.network(tokens, mask, past_key_values=cache, logits_to_keep=1).logits
                    return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

            network = self.example.network
            config, free = network.config, torch.export.Dim.DYNAMIC
            parts = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
            past = [torch.zeros(1, config.num_key_value_heads, 5, config.head_dim) for _ in parts]
            engines.stock_export(
                Step(network).eval(),
                (torch.ones(1, 3, dtype=torch.int64), torch.ones(1, 8, dtype=torch.int64), past),
                ["input_ids", "attention_mask", *(f"past_key_values.{part}" for part in parts)],
                output_names=["logits", *(f"present.{part}" for part in parts)],
                dynamic_shapes=({1: free}, {1: free}, [{2: free}] * len(past)),
            ).save(path)

        return self.kept("with-cache", write)

    def with_cache_matmul_n_bits(self) -> Path:
        return self.kept("with-cache-matmul-n-bits", lambda path: write_matmul_n_bits(self.with_cache(), path))

    def with_cache_quantize_dynamic(self) -> Path:
        return self.kept("with-cache-quantize-dynamic", lambda path: write_quantize_dynamic(self.with_cache(), path))

    def gguf(self) -> Path:
        """The weights in Q8_0. It has no vocabulary and keeps PyTorch's order of channels, so it is only for timing."""

        def write(path: Path) -> None:
            import gguf

            network = self.example.network
            config, writer = network.config, gguf.GGUFWriter(path, "llama")
            writer.add_tokenizer_model("none")
            writer.add_vocab_size(config.vocab_size)
            writer.add_context_length(config.max_position_embeddings)
            writer.add_block_count(config.num_hidden_layers)
            writer.add_embedding_length(config.hidden_size)
            writer.add_feed_forward_length(config.intermediate_size)
            writer.add_head_count(config.num_attention_heads)
            writer.add_head_count_kv(config.num_key_value_heads)
            writer.add_layer_norm_rms_eps(config.rms_norm_eps)
            names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
            for name, weight in network.named_parameters():
                kind = gguf.GGMLQuantizationType["Q8_0" if weight.dim() == 2 else "F32"]
                stored = gguf.quantize(weight.numpy(), kind)
                writer.add_tensor(str(names.get_name(name, (".weight",))), stored, raw_dtype=kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()

        return self.kept("gguf", write, "model.gguf")
