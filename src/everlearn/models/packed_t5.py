"""T5's forward pass for a CPU, with the rows of a batch concatenated so that there is no padding.

It gives the same results as Transformers' own pass, and calls the same modules, so adapters still apply. Hidden states
have the shape (1, tokens, width). Only attention loops over the rows, which is cheap on a CPU but not on a GPU.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from everlearn.models import sparse
from everlearn.models.dropout import drop
from everlearn.models.kv_cache import CacheBuffer
from everlearn.models.tokens import Ids

AdapterFunction = Callable[[Tensor, Tensor], Tensor]
"""Takes a linear layer's input and output, and returns the adapted output."""


@dataclass(eq=False)
class EncodedPrompt:
    """One row's encoded prompt, as one block's cross-attention needs it."""

    states: Tensor  # (tokens, width)
    keys: Tensor | None
    """Shape (heads, tokens, head size). None if the queries are projected instead: see `_cross_attention_inputs`."""
    values: Tensor | None
    """The same shape. If `keys` is None, this holds only the adapters' contribution, or None if there is none."""


@dataclass
class PackedDecoderState:
    """The caches of a batch that is being decoded."""

    encoded_prompts: list[list[EncodedPrompt]]  # by block, then row
    cache: list[tuple[CacheBuffer, CacheBuffer]]  # by block: keys and values
    seen: list[int]  # by row: the number of tokens decoded so far

    def keep(self, indices: list[int]) -> None:
        self.encoded_prompts = [[rows[index] for index in indices] for rows in self.encoded_prompts]
        self.seen = [self.seen[index] for index in indices]
        for buffer in chain(*self.cache):
            buffer.keep(indices, max(self.seen))

    def join(self, other: "PackedDecoderState") -> None:
        self.encoded_prompts = [
            rows + new_rows for rows, new_rows in zip(self.encoded_prompts, other.encoded_prompts, strict=True)
        ]
        self.seen += other.seen
        for buffer, other_buffer in zip(chain(*self.cache), chain(*other.cache), strict=True):
            buffer.join(other_buffer)


class PackedT5:
    """Runs a Transformers T5 model on packed rows."""

    def __init__(
        self,
        model: Any,
        can_bypass: Callable[[nn.Module], bool],
        adapters: Callable[[nn.Module], list[AdapterFunction]],
    ) -> None:
        """`can_bypass` says whether a linear layer's weight may be used directly. `adapters` lists its adapters."""
        self.model, self.can_bypass, self.adapters = model, can_bypass, adapters
        self.heads, self.head_size = model.config.num_heads, model.config.d_kv
        self.relu = model.config.dense_act_fn == "relu" and not model.config.is_gated_act

    @property
    def dropout(self) -> float:
        return self.model.config.dropout_rate if self.model.training else 0.0

    def optimise_frozen_weights(self) -> None:
        """Store the feed-forward weights in the layout that the sparse pass reads. They must not be trained."""
        if self.relu:
            for block in (*self.model.encoder.block, *self.model.decoder.block):
                sparse.store_column_major(block.layer[-1].DenseReluDense.wo)

    def encode(self, prompts: Sequence[Ids], blocks: int | None = None) -> Tensor:
        """Run the encoder, or only its first `blocks` blocks, and apply its final layer norm."""
        stack, lengths = self.model.encoder, [*map(len, prompts)]
        states, bias = drop(_embed(stack, prompts), self.dropout), _position_bias(stack, max(lengths))
        for block in stack.block[:blocks]:
            states = self._feed_forward(block.layer[-1], self._self_attention(block.layer[0], states, lengths, bias))
        return drop(stack.final_layer_norm(states), self.dropout)

    def logits(self, prompts: Sequence[Ids], decoder_inputs: Sequence[Ids], *, watched: bool = False) -> Tensor:
        """Return logits for every token of the decoder's inputs, of shape (tokens, vocabulary).

        `watched` says that some layers must see every row's tokens, even if its prompt is the same as another's.
        """
        stack, lengths = self.model.decoder, [*map(len, decoder_inputs)]
        encode = self._cross_attention_inputs if watched or self.dropout else self._shared_cross_attention_inputs
        encoded_prompts = encode(prompts, sum(lengths) / len(lengths))
        states, bias = drop(_embed(stack, decoder_inputs), self.dropout), _position_bias(stack, max(lengths))
        bias = bias + torch.full(bias.shape[-2:], -torch.inf, dtype=bias.dtype).triu(1)
        for block, block_prompts in zip(stack.block, encoded_prompts, strict=True):
            states = self._self_attention(block.layer[0], states, lengths, bias)
            states = self._cross_attention(block.layer[1], states, lengths, block_prompts)
            states = self._feed_forward(block.layer[-1], states)
        return self._output_logits(states)

    def start_decoding(self, prompts: Sequence[Ids]) -> PackedDecoderState:
        """Encode the prompts, and return an empty state for `step`."""
        empty = torch.empty(len(prompts), self.heads, 0, self.head_size, dtype=self.model.dtype)
        cache = [(CacheBuffer(empty), CacheBuffer(empty)) for _ in self.model.decoder.block]
        return PackedDecoderState(self._shared_cross_attention_inputs(prompts, 1), cache, [0] * len(prompts))

    def step(self, state: PackedDecoderState, tokens: list[int]) -> Tensor:
        """Feed one more token of each row, and return the next logits, of shape (rows, vocabulary)."""
        stack, seen = self.model.decoder, max(state.seen)
        states = _embed(stack, [tuple(tokens)])
        bias = stack.block[0].layer[0].SelfAttention.compute_bias(1, seen + 1, past_seen_tokens=seen)
        if min(state.seen) < seen:  # mask the cache columns from before a row joined
            bias = bias.masked_fill(torch.arange(seen, -1, -1) > torch.tensor(state.seen).view(-1, 1, 1, 1), -torch.inf)
        state.seen = [count + 1 for count in state.seen]
        for index, block in enumerate(stack.block):
            layer = block.layer[0]
            queries, *new = (part.permute(2, 1, 0, 3) for part in self._queries_keys_values(layer, states))
            keys, values = (buffer.append(part) for buffer, part in zip(state.cache[index], new, strict=True))
            attended = scaled_dot_product_attention(queries, keys, values, bias, scale=1.0)
            states = states + layer.SelfAttention.o(attended.reshape(1, len(tokens), -1))
            states = self._cross_attention(block.layer[1], states, [1] * len(tokens), state.encoded_prompts[index])
            states = self._feed_forward(block.layer[-1], states)
        return self._output_logits(states).float()

    def _split_heads(self, x: Tensor) -> Tensor:
        """Reshape (1, tokens, heads × head size) to (1, heads, tokens, head size)."""
        return x.unflatten(-1, (self.heads, self.head_size)).transpose(1, 2)

    def _queries_keys_values(self, layer: Any, states: Tensor) -> list[Tensor]:
        attention, x = layer.SelfAttention, layer.layer_norm(states)
        return [self._split_heads(linear(x)) for linear in (attention.q, attention.k, attention.v)]

    def _self_attention(self, layer: Any, states: Tensor, lengths: list[int], bias: Tensor) -> Tensor:
        # Split along the tokens in their own layout, so that the backward pass joins them without a second copy.
        parts = (part.transpose(1, 2).split(lengths, dim=1) for part in self._queries_keys_values(layer, states))
        attended = []
        for length, *row in zip(lengths, *parts, strict=True):
            queries, keys, values = (part.transpose(1, 2) for part in row)
            attended.append(_attend(queries, keys, values, bias[..., :length, :length], self.dropout).transpose(1, 2))
        return states + drop(layer.SelfAttention.o(torch.cat(attended, dim=1).flatten(2)), self.dropout)

    def _shared_cross_attention_inputs(
        self, prompts: Sequence[Ids], queries_per_row: float
    ) -> list[list[EncodedPrompt]]:
        """Encode each distinct prompt once. The rows that repeat it get the same object."""
        index_of = {prompt: index for index, prompt in enumerate(dict.fromkeys(prompts))}
        by_block = self._cross_attention_inputs([*index_of], queries_per_row)
        return [[distinct[index_of[prompt]] for prompt in prompts] for distinct in by_block]

    def _cross_attention_inputs(self, prompts: Sequence[Ids], queries_per_row: float) -> list[list[EncodedPrompt]]:
        """Encode the prompts, and prepare each block's cross-attention inputs for each row.

        q·(K·x) equals (Kᵀ·q)·x, and a weighted sum of V·x equals V times the weighted sum of x. So when a row has
        few queries, it is cheaper to project them than to compute keys and values for its whole prompt, even though
        every head then attends over the full width.
        """
        states, lengths, encoded_prompts = self.encode(prompts), [*map(len, prompts)], []

        def by_row(x: Tensor | None) -> Sequence[Tensor | None]:
            return [None] * len(lengths) if x is None else self._split_heads(x)[0].split(lengths, dim=1)

        rows = states[0].split(lengths)
        for block in self.model.decoder.block:
            k, v = block.layer[1].EncDecAttention.k, block.layer[1].EncDecAttention.v
            keys = values = None
            must_call_layers = self.adapters(k) or not (self.can_bypass(k) and self.can_bypass(v))
            if must_call_layers or 2 * queries_per_row > self.head_size:
                keys, values = k(states), v(states)
            else:
                for adapter in self.adapters(v):
                    zeros = states.new_zeros(()).expand(*states.shape[:2], v.out_features)
                    values = adapter(states, zeros if values is None else values)
            encoded_prompts.append(
                [EncodedPrompt(*row) for row in zip(rows, by_row(keys), by_row(values), strict=True)]
            )
        return encoded_prompts

    def _cross_attention(
        self, layer: Any, states: Tensor, lengths: list[int], encoded_prompts: list[EncodedPrompt]
    ) -> Tensor:
        attention = layer.EncDecAttention
        queries = self._split_heads(attention.q(layer.layer_norm(states)))[0]  # (heads, tokens, head size)
        project_queries = encoded_prompts[0].keys is None
        if project_queries:
            queries = queries @ attention.k.weight.unflatten(0, (self.heads, -1))  # (heads, tokens, width)
        # Neighbouring rows with the same prompt attend to it together.
        runs = groupby(zip(encoded_prompts, lengths, strict=True), key=itemgetter(0))
        prompts, run_lengths = zip(*((prompt, sum(length for _, length in run)) for prompt, run in runs), strict=True)
        weighted_states, weighted_values = [], []
        for row_queries, prompt in zip(queries.split(run_lengths, dim=1), prompts, strict=True):
            keys = prompt.states if prompt.keys is None else prompt.keys
            weights = drop((row_queries.contiguous() @ keys.mT).softmax(dim=-1), self.dropout)
            if project_queries:
                weighted_states.append(weights @ prompt.states)
            if prompt.values is not None:
                weighted_values.append(weights @ prompt.values)
        parts = [torch.cat(weighted_values, dim=1)] if weighted_values else []
        if project_queries:
            parts.append(torch.cat(weighted_states, dim=1) @ attention.v.weight.unflatten(0, (self.heads, -1)).mT)
        return states + drop(attention.o(sum(parts[1:], parts[0]).transpose(0, 1).flatten(1)[None]), self.dropout)

    def _feed_forward(self, layer: Any, states: Tensor) -> Tensor:
        dense, x = layer.DenseReluDense, layer.layer_norm(states)
        if self.relu and all(self.can_bypass(linear) and not self.adapters(linear) for linear in (dense.wi, dense.wo)):
            output = sparse.relu_feed_forward(x[0], dense.wi.weight, dense.wo.weight, self.dropout)
        else:
            output = dense(x)
        return states + drop(output, self.dropout)

    def _output_logits(self, states: Tensor) -> Tensor:
        states = drop(self.model.decoder.final_layer_norm(states)[0], self.dropout)
        scaled = states * states.shape[1] ** -0.5 if self.model.config.scale_decoder_outputs else states
        return self.model.lm_head(scaled)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, dropout: float) -> Tensor:
    """Compute one row's attention."""
    # In bf16, the fused kernel's backward pass is three times as slow as plain products.
    if dropout or (queries.dtype == torch.bfloat16 and torch.is_grad_enabled()):
        return (drop(torch.baddbmm(bias[0], queries[0], keys[0].mT).softmax(dim=-1), dropout) @ values[0])[None]
    return scaled_dot_product_attention(queries, keys, values, bias, scale=1.0)


def _embed(stack: Any, sequences: Sequence[Ids]) -> Tensor:
    return stack.embed_tokens(torch.tensor([[*chain.from_iterable(sequences)]]))


def _position_bias(stack: Any, length: int) -> Tensor:
    """Return T5's relative position bias, of shape (1, heads, length, length).

    It depends only on distance, so a shorter row uses its top left corner.
    """
    return stack.block[0].layer[0].SelfAttention.compute_bias(length, length).contiguous()
