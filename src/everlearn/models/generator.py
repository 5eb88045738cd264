"""The frozen language model, with one interface for encoder-decoder and decoder-only families."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import date
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from everlearn import distributed
from everlearn.caller import argument
from everlearn.config import Hardware
from everlearn.errors import InputError
from everlearn.models import batching, budgets, devices, files, layers, loading
from everlearn.models.cross_entropy import summed_cross_entropy
from everlearn.models.kv_cache import CACHE
from everlearn.models.layers import Layer, LayerRule
from everlearn.models.packed_t5 import AdapterFunction, PackedT5
from everlearn.models.prefix_tree import PrefixTree, tree_batches
from everlearn.models.recompute import CheckpointedForward
from everlearn.models.tokens import ExampleTokenizer, Ids, Row, common_prefix_length

T = TypeVar("T")
_MIN_SAVED_TOKENS = 64  # below this, a separate pass for a shared prefix costs more than it saves


class Generator:
    """A frozen language model. Methods attach adapters to it and read its logits, as `self.backbone`.

    It uses optimisations that do not change the results. On a CPU, rows run without padding (`PackedT5` and
    `PrefixTree`). Otherwise, a prefix that all rows of a batch share is computed once.
    """

    def __init__(
        self,
        name: str,
        hardware: Hardware,
        *,
        revision: str | None = None,
        chat_template: str | dict[str, str] | None = None,
        today: date | None = None,
        four_bit: bool = False,
        full_precision: bool = False,
        stock: bool = False,
        layer_rule: LayerRule = layers.CURRENT_RULE,
    ) -> None:
        """Load the model `name` from the hub or a folder.

        `chat_template` replaces the model's own, and an empty one removes it. `today` fixes the date that the
        template sees. `full_precision` keeps the weights in float32 even under bf16, as training them requires.
        `stock` turns off the optimisations, so that they can be checked against Transformers' own forward pass.
        """
        self.name, self.device = name, devices.choose_device(hardware.device)
        self.dtype = devices.choose_dtype(hardware.precision, self.device)
        self.precision = "fp32" if self.dtype == torch.float32 else "bf16"
        self.four_bit, self._stock, self._layer_rule = four_bit, stock, layer_rule
        self.checkpointing = hardware.checkpointing
        self.sharded = hardware.shard and distributed.size() > 1

        weight_dtype = torch.float32 if full_precision else self.dtype
        self.model, tokenizer = loading.load(name, revision, hardware, weight_dtype, four_bit)
        self.revision = files.loaded_revision(name, revision)
        self.fingerprint = files.fingerprint(self.model.parameters())
        if chat_template is not None:
            tokenizer.chat_template = chat_template or None
        self.tokens = ExampleTokenizer(tokenizer, self.model, today)

        self.encoder_decoder: bool = self.model.config.is_encoder_decoder
        self.parameter_count: int = self.model.num_parameters()
        self.max_positions = loading.max_positions(self.model)
        self.stacks = layers.find_stacks(self.model)
        self.all_layers = layers.find_layers(self.model, self.stacks, layer_rule)
        self.embedding: Any = self.stacks[0].module.get_input_embeddings()
        """The embedding table of the prompt's tokens."""
        self.width: int = self.embedding.weight.shape[1]
        self.depth = len(self.stacks[0].blocks)
        cache = DynamicCache(config=self.model.config.get_text_config())
        self._has_full_cache = all(type(layer) is DynamicLayer for layer in cache.layers)  # no window or recurrence

        self.rowwise = False
        """Set this while an adapter holds state for each row of a batch. Every layer's input then has the shape
        (rows, tokens, width): rows are not packed, and share no prefix."""
        self._adapters_enabled = True
        self._adapters: dict[nn.Module, list[AdapterFunction]] = {}
        self._hooked: set[nn.Module] = set()
        self._watched: set[nn.Module] = set()
        self._token_masks: dict[bool, Tensor] = {}  # of the current pass, by Layer.reads_encoder; empty when packed

        self._move_to_device()
        self._packed = None
        single_dtype = not four_bit and weight_dtype == self.dtype
        if self.model.config.model_type == "t5" and self.device == torch.device("cpu") and single_dtype:
            self._packed = PackedT5(self.model, self._can_bypass, self._active_adapters)
            if not (full_precision or self.sharded):
                self._packed.optimise_frozen_weights()
        packs_rows = self._packed is not None and not (self.checkpointing or self.sharded)
        size = self.depth * self.width
        self.micro_tokens = hardware.micro_tokens or budgets.pass_tokens(self.device, size, packs_rows)
        """The token budget of one training pass."""
        self.cache_tokens = budgets.cache_tokens(self.device, size, self.model.config, self.dtype, self.sharded)
        """The token budget of the key-value cache, summed over all the sequences being generated."""

    @property
    def shortcuts(self) -> bool:
        """Whether optimisations may change how the rows of a batch are laid out."""
        return not (self.sharded or self.rowwise or self._stock)

    @property
    def packed(self) -> PackedT5 | None:
        """The packed T5 pass, if it can be used at the moment."""
        return self._packed if self._can_rearrange_pass() else None

    def _can_rearrange_pass(self) -> bool:
        return self.shortcuts and not (self.checkpointing and torch.is_grad_enabled())

    def _can_share_prefixes(self) -> bool:
        """A shared token must need neither dropout of its own nor to be seen once for each row."""
        return self._can_rearrange_pass() and not self.model.training and self._has_full_cache and not self._watched

    def _runs_prefix_trees(self) -> bool:
        """The model must take any attention mask. On a GPU, such a mask would rule out the fastest kernels."""
        takes_any_mask = self.model.is_backend_compatible() and not self.encoder_decoder
        return takes_any_mask and self.device == torch.device("cpu") and self._can_share_prefixes()

    def _can_bypass(self, linear: Any) -> bool:
        """Return whether the layer's weight may be used directly, without calling the layer."""
        return type(linear) is nn.Linear and linear not in self._watched

    def _active_adapters(self, linear: nn.Module) -> list[AdapterFunction]:
        return self._adapters.get(linear, []) if self._adapters_enabled else []

    def _blocks(self) -> list[Any]:
        return [block for stack in self.stacks for block in stack.blocks]

    def _move_to_device(self) -> None:
        """Move the model to its device, after setting up activation checkpointing and sharding."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)  # or some kernels would open a context on the first GPU too
            torch.backends.cuda.enable_cudnn_sdp(False)  # it makes a new plan for each shape, and our shapes vary
        if self.checkpointing:
            for block in self._blocks():
                block.forward = CheckpointedForward(block.forward)
        if self.sharded:
            if self.four_bit:
                raise InputError(f"{argument('shard', True)} cannot split a 4-bit model. Leave out one of the two.")
            from torch.distributed.fsdp import fully_shard

            mesh = torch.distributed.init_device_mesh(self.device.type, (distributed.size(),))
            for block in self._blocks():
                fully_shard(block, mesh=mesh, reshard_after_forward=True)
        if not self.four_bit:
            self.model.to(self.device)

    def layers(self, targets: str) -> list[Layer]:
        """Return the query and value projections for `qv`, or every linear layer in the blocks for `all`."""
        return layers.select(self.all_layers, targets, self._layer_rule)

    def attach(self, layer: Layer, adapter: AdapterFunction) -> None:
        """Make the layer return `adapter(input, output)` from now on. The model's state dict does not change.

        The adapter must return `output` plus a function of `input` alone.
        """
        if layer.module not in self._hooked:
            self._hooked.add(layer.module)
            layer.module.register_forward_hook(self._apply_adapters)
        self._adapters.setdefault(layer.module, []).append(adapter)

    def _apply_adapters(self, linear: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        for adapter in self._active_adapters(linear):
            output = adapter(inputs[0], output)
        return output

    @contextmanager
    def unadapted(self) -> Iterator[None]:
        """Disable all adapters within the block."""
        previous, self._adapters_enabled = self._adapters_enabled, False
        try:
            yield
        finally:
            self._adapters_enabled = previous

    @contextmanager
    def scratch_adapters(self) -> Iterator[None]:
        """Within the block, freeze the weights and apply only the adapters attached in it, which end with it."""
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        previous = self._adapters, self._adapters_enabled, self.rowwise
        self._adapters, self._adapters_enabled, self.rowwise = {}, True, False
        for parameter in trainable:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            self._adapters, self._adapters_enabled, self.rowwise = previous
            for parameter in trainable:
                parameter.requires_grad_(True)

    @contextmanager
    def watching(self, watched: Sequence[Layer], see: Callable[[Layer, Tensor, Tensor], None]) -> Iterator[None]:
        """Within the block, `logits` calls `see(layer, inputs, outputs)` for each of the watched layers.

        Both tensors are float32, have the shape (tokens, size) and leave out padding.
        """

        def make_hook(layer: Layer) -> Callable[..., None]:
            def hook(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
                real = self._token_masks[layer.reads_encoder].flatten() if self._token_masks else slice(None)
                with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                    see(layer, inputs[0].flatten(0, -2)[real].float(), output.flatten(0, -2)[real].float())

            return hook

        handles = [layer.module.register_forward_hook(make_hook(layer)) for layer in watched]
        previous, self._watched = self._watched, self._watched | {layer.module for layer in watched}
        try:
            yield
        finally:
            self._watched = previous
            for handle in handles:
                handle.remove()

    def set_training(self, training: bool, dropout: bool = False) -> None:
        """Switch between training and inference. The model's own dropout stays off unless `dropout` is set."""
        # A model with no dropout stays in eval mode, in which rows can share a prefix.
        self.model.train(training and dropout and loading.has_dropout(self.model))
        if self.checkpointing:
            for block in self._blocks():
                cast(CheckpointedForward, block.forward).enabled = training

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """Return this process's share of some work that needs no gradients.

        With a sharded model that is all of it, because every process must take part in every forward pass.
        """
        return items if self.sharded else items[distributed.rank() :: distributed.size()]

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Sum, in place, the tensors that each process computed from its `share`."""
        if self.sharded:
            distributed.broadcast(tensors)
        else:
            distributed.add_up(tensors)

    def batches(self, rows: Sequence[Row], *, training: bool = False, added: int = 0) -> list[list[int]]:
        """Group the indices of the rows into forward passes. `added` is the tokens that a method adds to each row."""
        lengths = [added + len(row.prompt) + len(row.answer) for row in rows]
        if training:
            return self.batch_by_length(lengths, self.micro_tokens)
        # More rows fit without gradients, but a larger packed batch would outgrow a CPU's cache.
        return self.batch_by_length(lengths, (2 if self.packed else 4) * self.micro_tokens)

    def logits_batches(self, rows: Sequence[Row], added: int = 0) -> list[list[int]]:
        """Group rows for `logits` like a training batch, but count a prefix once if `logits` would now run it once."""
        if added or not self._runs_prefix_trees():
            return self.batches(rows, training=True, added=added)
        return tree_batches(rows, self.micro_tokens)

    def batch_by_length(self, lengths: Sequence[int], budget: int) -> list[list[int]]:
        """Group indices into forward passes of at most `budget` tokens, including any padding."""
        if self.packed:
            return batching.packed_batches(lengths, budget)
        return batching.padded_batches(lengths, budget, batching.pass_overhead(budget, self.device))

    def pad(self, sequences: Sequence[Ids], *, left: bool = False) -> tuple[Tensor, Tensor]:
        """Return the padded ids and a boolean attention mask, on the model's device."""
        return batching.pad(sequences, self.tokens.pad_id, self.device, left=left)

    def cross_entropy(self, rows: Sequence[Row]) -> Tensor:
        """Return the cross-entropy loss, summed over the rows' target tokens with their weights and soft targets."""
        return summed_cross_entropy(self._logits(rows), rows)

    def targets(self, rows: Sequence[Row]) -> Tensor:
        """Return the rows' target tokens, concatenated in the same order as `logits`."""
        return torch.tensor([token for row in rows for token in row.targets], device=self.device)

    def logits(self, rows: Sequence[Row]) -> Tensor:
        """Return float32 logits for the rows' target tokens, concatenated: shape (targets, vocabulary)."""
        return self._logits(rows).float()

    def _logits(self, rows: Sequence[Row]) -> Tensor:
        if self.encoder_decoder:
            return self._encoder_decoder_logits(rows)
        return self._prefix_tree_logits(rows) if self._runs_prefix_trees() else self._decoder_logits(rows)

    def _encoder_decoder_logits(self, rows: Sequence[Row]) -> Tensor:
        start = self.model.generation_config.decoder_start_token_id
        prompts, decoder_inputs = [row.prompt for row in rows], [(start, *row.answer[:-1]) for row in rows]
        if packed := self.packed:
            self._token_masks = {}
            return packed.logits(prompts, decoder_inputs, watched=bool(self._watched))
        ids, mask = self.pad(prompts)
        decoder_ids, decoder_mask = self.pad(decoder_inputs)
        self._token_masks = {True: mask, False: decoder_mask}
        positions = self._position_index([range(len(inputs)) for inputs in decoder_inputs])
        inputs = {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": decoder_ids}
        return self.forward(positions, **inputs, use_cache=False).logits.squeeze(0)

    def _decoder_logits(self, rows: Sequence[Row]) -> Tensor:
        shared, cache = self.run_shared_prefix(rows)
        # Padding is on the right, where causal attention never looks, so the model needs no mask.
        ids, mask = self.pad([row.decoder_input[shared:] for row in rows])
        self._token_masks = {False: mask}
        positions = self._position_index([[column - shared for column in row.target_columns] for row in rows])
        output = self.forward(positions, input_ids=ids, use_cache=shared > 0, **{CACHE: cache})
        return output.logits.squeeze(0)

    def _prefix_tree_logits(self, rows: Sequence[Row]) -> Tensor:
        by_row: dict[int, Tensor] = {}
        for indices in tree_batches(rows, self.micro_tokens):
            batch = [rows[index] for index in indices]
            tree = PrefixTree.of([row.decoder_input for row in batch])
            columns = [
                path[column] for row, path in zip(batch, tree.paths, strict=True) for column in row.target_columns
            ]
            output = self.forward(self._position_index([columns]), **tree.model_inputs(self.dtype), use_cache=False)
            if len(batch) == len(rows):
                return output.logits.squeeze(0)
            by_row |= zip(indices, output.logits.squeeze(0).split([len(row.targets) for row in batch]), strict=True)
        return torch.cat([by_row[index] for index in range(len(rows))])

    def _position_index(self, columns: Sequence[Sequence[int]]) -> tuple[Tensor, ...]:
        """Turn each row's columns into (row, column) index tensors. A boolean mask would force a GPU sync."""
        pairs = [(row, column) for row, row_columns in enumerate(columns) for column in row_columns]
        return torch.tensor(pairs, dtype=torch.long, device=self.device).view(-1, 2).unbind(dim=1)

    def forward(self, positions: Any, **inputs: Any) -> Any:
        """Call the model, but apply its output head only to `hidden_states[positions]`.

        The output's logits have the shape (1, selected positions, vocabulary). Use `squeeze` on them: the backward
        pass of indexing would copy them all.
        """
        head = self.model.get_output_embeddings()
        handle = head.register_forward_pre_hook(lambda _, head_inputs: head_inputs[0][positions][None])
        try:
            with self.autocast():
                return self.model(**inputs)
        finally:
            handle.remove()

    def run_shared_prefix(self, rows: Sequence[Row]) -> tuple[int, Any]:
        """Run a decoder once on the tokens that all the rows start with. Return their count and the batch's cache.

        Returns (0, None) if that would change the result, or save too little.
        """
        # The prefix must end before the position that predicts a row's first target.
        shared = common_prefix_length([row.prompt[: min(row.earlier, default=0) - 1] for row in rows])
        if not self._can_share_prefixes() or shared * (len(rows) - 1) < _MIN_SAVED_TOKENS:
            return 0, None
        ids = torch.tensor([rows[0].prompt[:shared]], device=self.device)
        with self.autocast():
            cache = self.stacks[0].module(input_ids=ids, use_cache=True)[CACHE]
        cache.batch_repeat_interleave(len(rows))
        return shared, cache

    @torch.no_grad()
    def features(self, rows: Sequence[Row], blocks: int | None = None) -> Tensor:
        """Mean-pool the base model's hidden states over each row's query, giving the shape (rows, width).

        The states are taken after the first `blocks` blocks, or all of them, and the final layer norm.
        """
        stack, queries = self.stacks[0], [row.query for row in rows]
        if packed := self.packed:
            with self.unadapted():
                states = packed.encode(queries, self.depth if blocks is None else blocks)
            return torch.stack([row.mean(dim=0) for row in states[0].float().split([*map(len, queries)])])
        ids, mask = self.pad(queries)
        all_blocks = stack.blocks
        setattr(stack.module, stack.attribute, all_blocks[:blocks])
        try:
            with self.unadapted(), self.autocast():
                states = stack.module(input_ids=ids, attention_mask=mask, use_cache=False).last_hidden_state
        finally:
            setattr(stack.module, stack.attribute, all_blocks)
        return (mask[:, None].float() @ states.float())[:, 0] / mask.sum(dim=1, keepdim=True)

    def autocast(self) -> AbstractContextManager[Any]:
        """Autocast to bf16 if the weights are float32. Adapters do not need it: they cast to their input's type."""
        mixed = self.dtype != self.embedding.weight.dtype
        return torch.autocast(self.device.type, torch.bfloat16, enabled=mixed)

    def flops(
        self, rows: Sequence[Row], *, trains_weights: bool, added: int = 0, adapters: Mapping[Layer, int]
    ) -> float:
        """Estimate the FLOPs of a training pass, counting the linear layers and the head, and no padding.

        `adapters` holds the FLOPs for each token that a method adds to a layer.
        """
        prompts, answers = sum(added + len(row.prompt) for row in rows), sum(len(row.answer) for row in rows)
        tokens = {True: prompts, False: answers if self.encoder_decoder else prompts + answers - len(rows)}
        products = sum(layer.d_in * layer.d_out * tokens[layer.reads_encoder] for layer in self.all_layers)
        products += sum(len(row.targets) for row in rows) * self.model.get_output_embeddings().weight.numel()
        of_adapters = sum(per_token * tokens[layer.reads_encoder] for layer, per_token in adapters.items())
        return float(layers.weight_flops(products, trains_weights) + of_adapters)
