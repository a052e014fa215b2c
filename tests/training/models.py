"""Small models that return a loss, each with a maker of batches."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import ortops.torch


class Loss(nn.Module):
    """`function(net, *inputs)` as a module."""

    def __init__(self, net, function):
        super().__init__()
        self.net, self.function = net, function

    def forward(self, *inputs):
        return self.function(self.net, *inputs)


def feeds_of(batch):
    return {f"inputs_{index}": tensor.detach().numpy() for index, tensor in enumerate(batch)}


def varying(batch, *axes):
    """Export options by which these axes of every input may vary."""
    return {"dynamic_shapes": (tuple({axis: f"axis{axis}" for axis in axes} for _ in batch),)}


def language_model(kind, dropout=0.0):
    """Both tie their output layer to the embedding."""
    sizes = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}
    sizes |= {"num_hidden_layers": 2, "max_position_embeddings": 16, "initializer_range": 0.2}
    if kind == "bert":
        config = transformers.BertConfig(hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout, **sizes)
        net = transformers.BertForMaskedLM(config)
    else:
        config = transformers.LlamaConfig(num_key_value_heads=2, tie_word_embeddings=True, use_cache=False, **sizes)
        net = transformers.LlamaForCausalLM(config)
    return Loss(net, lambda net, ids, mask, labels: net(input_ids=ids, attention_mask=mask, labels=labels).loss)


def sentences(batch=2, tokens=6):
    mask = torch.arange(tokens) < torch.linspace(tokens, 3, batch)[:, None]
    ids = torch.randint(1, 37, (batch, tokens)) * mask
    return ids, mask.long(), ids.masked_fill(~mask, -100)


def deformable_layer():
    layer = ortops.torch.MultiScaleDeformableAttention(8, 2, 2, 2)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.3)
    return Loss(
        layer, lambda layer, query, points, values: layer(query, points, values, [[4, 5], [2, 3]]).square().mean()
    )


def queries(batch=2):
    return torch.randn(batch, 3, 8), torch.rand(batch, 3, 2, 2), torch.randn(batch, 26, 8)


def classifier(*middle):
    net = nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 3))
    return Loss(net, lambda net, x, labels: F.cross_entropy(net(x), labels))


def labelled(batch=8):
    return torch.randn(batch, 6), torch.randint(3, (batch,))


def step_in_pytorch(model, optimizer, batch):
    optimizer.zero_grad()
    loss = model(*batch)
    loss.backward()
    optimizer.step()
    return loss.item()


def assert_same_weights(trainer, model, tolerance=1e-5):
    actual = {name: torch.from_numpy(array) for name, array in trainer.state_dict().items()}
    torch.testing.assert_close(actual, dict(model.state_dict()), atol=tolerance, rtol=tolerance)


def sentence_classifier(dropout=0.0):
    sizes = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}
    sizes |= {"num_hidden_layers": 1, "max_position_embeddings": 16, "initializer_range": 0.2, "num_labels": 3}
    config = transformers.BertConfig(hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout, **sizes)
    return transformers.BertForSequenceClassification(config)


def labelled_sentences(batch=2):
    ids, mask, _ = sentences(batch, 4 + batch)
    return {"input_ids": ids, "attention_mask": mask, "labels": torch.randint(3, (batch,))}


def image_classifier():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_hidden_layers": 1}
    config = transformers.ViTConfig(image_size=8, patch_size=4, initializer_range=0.2, num_labels=3, **sizes)
    return transformers.ViTForImageClassification(config)


def labelled_images(batch=2):
    return {"pixel_values": torch.randn(batch, 3, 8, 8), "labels": torch.randint(3, (batch,))}


def arrays_of(batch):
    return {name: tensor.numpy() for name, tensor in batch.items()}
