"""Attention blocks in PyTorch, with each part replaceable."""

import math

import numpy as np
import torch

from tests.workers.passes.graphs import normal, trace

HEADS, SIZE = 4, 8
WIDTH = HEADS * SIZE
LOWEST = torch.finfo(torch.float32).min
AXES = {"x": "b s -", "mask": "b s"}
CACHED_AXES = {"x": "b s -", "mask": "b t", "past_k": "b - p -", "past_v": "b - p -"}
CACHED_OUTPUTS = ("y", "present_k", "present_v")


def project(x, seed, width=WIDTH):
    return x @ torch.from_numpy(normal(WIDTH, width, seed=seed) * 0.3) + torch.linspace(
        -1, 1, width
    )


def split(x):
    return x.view(x.shape[0], x.shape[1], -1, SIZE).transpose(1, 2)


def merge(x):
    return x.transpose(1, 2).reshape(x.shape[0], x.shape[2], -1)


def qkv(x, kv_heads=HEADS):
    widths = (WIDTH, kv_heads * SIZE, kv_heads * SIZE)
    return [split(project(x, seed, width)) for seed, width in enumerate(widths)]


def attend(q, k, v, edit=lambda scores: scores, after=lambda probabilities: probabilities):
    return merge(after(edit(q @ k.transpose(-1, -2) / math.sqrt(SIZE)).softmax(-1)) @ v)


def guard(probabilities):
    return torch.where(probabilities.isnan(), 0.0, probabilities)


def ahead(scores):
    """How far each key lies after each query, the queries being the last positions."""
    keys = torch.arange(scores.shape[-1])
    return (
        keys[None, :] - torch.arange(scores.shape[-1] - scores.shape[-2], scores.shape[-1])[:, None]
    )


def keys_of(mask):
    return mask[:, None, None, :].bool()


def additive(visible, hidden=LOWEST):
    return torch.where(visible, 0.0, hidden)


def masks(batch, length):
    """Right, left and holed padding, in rotation; a fifth row is padding throughout."""
    mask = np.ones((batch, length), np.int64)
    cuts = [slice(0), slice(length - length // 2, None), slice(length // 2), slice(1, None, 3)]
    for row, cut in zip(mask, [*cuts, slice(None)], strict=False):
        row[cut] = 0
    return mask


def feed(batch, length):
    return {"x": normal(batch, length, WIDTH), "mask": masks(batch, length)}


def cached_feed(batch, length, past, kv_heads=HEADS):
    return {
        "x": normal(batch, length, WIDTH),
        "mask": masks(batch, past + length),
        "past_k": normal(batch, kv_heads, past, SIZE, seed=1),
        "past_v": normal(batch, kv_heads, past, SIZE, seed=2),
    }


FEEDS = [feed(1, 1), feed(1, 9), feed(5, 13)]
# Prefill, a step, and several new tokens on a cache, alone and in a batch.
CACHED_SHAPES = [(1, 6, 0), (5, 7, 0), (1, 1, 5), (5, 1, 9), (5, 3, 4), (2, 8, 1)]


def export(function, **options):
    return trace(function, AXES, feed(2, 6), **options)
