"""Any of transformers' masked language models, with all or only its top layers fine-tuned.

For all but RoBERTa, the model's own forward pass always runs. Where the frozen layers' output is stored, they just
return that.
B is the batch, L the tokens, D the width.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from reelqa.common.errors import ReelError
from reelqa.train import migration
from reelqa.train.data.batching import cut, padded
from reelqa.train.heads.reuse import reused

from . import loading
from .probing import agree, in_fp32, random_words, replaced_forward, require_exact, weights_behind
from .roberta import Roberta, is_plain_roberta, word_predictor
from .stored import ROLES, StoredTokenizer, stored_roberta

STORE_BYTES = 4 * 2**30
DENSE = 0.8  # the share of words among a batch's positions above which it runs whole
GROUP = 32  # questions, which come sorted by length
FP32_ONLY = ("deberta",)  # its first version masks with a number that half precision cannot hold


class _LowerLayersDone(Exception):
    """Ends a forward pass early."""


class MaskedLanguageModel(nn.Module):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        if "add_pooling_layer" in inspect.signature(type(model)).parameters:
            model.pooler = None
        self.model, self.tokenizer = model, tokenizer
        self.width: int = model.config.hidden_size
        self.layers = _layers_of(model)
        self.frozen = 0  # layers, from the bottom
        self.name: str | None = None  # of the pretrained model, or the hash of a run's frozen weights
        self.is_roberta = isinstance(model, Roberta)
        self.is_pretrained = False  # or else it is a run's
        self._stored: dict[tuple[int, ...], Tensor] = {}
        self._stored_positions = 0
        self._further_outputs: int | None = None  # of a layer that returns a tuple

    @classmethod
    def from_pretrained(cls, name: str) -> Self:
        config = loading.load_config(name)
        if type(config) not in loading.library().MODEL_FOR_MASKED_LM_MAPPING or config.is_encoder_decoder:
            raise ReelError(
                f"{name} is a {config.model_type} model, and this head needs a masked language model, such as "
                "RoBERTa, BERT or DeBERTa. A causal one is for --head gpt2."
            )
        tokenizer = loading.load_tokenizer(name, config)
        loading.require_special_tokens(name, tokenizer, config, ROLES)
        if (padding := getattr(config, "pad_token_id", None)) not in (None, *tokenizer.all_special_ids):
            raise loading.misfit(name, f"the model pads with token {padding}, which is not a special token")
        model = loading.load_weights(name, loading.library().AutoModel, config)
        language = cls(Roberta.like(model) if is_plain_roberta(config) else model, tokenizer)
        language.name, language.is_pretrained = name, True
        if not language.is_roberta:
            fault = "a question's result must not depend on the padding in its batch"
            require_exact(name, language, language._ignores_padding, fault)
            if not language._calls_its_layers():
                language.layers = ()
        return language

    @classmethod
    def from_run(cls, run: Path, frozen_layers: int) -> Self:
        """Its weights are not yet set."""
        language = cls(*(stored_roberta(run) or _stored_by_library(run)))
        language.frozen = min(frozen_layers, len(language.layers))
        return language

    def save(self, run: Path) -> None:
        if isinstance(self.tokenizer, StoredTokenizer):
            self.tokenizer.copy_to(run)
        else:
            loading.save_architecture(self.model, self.tokenizer, run)

    @property
    def positions(self) -> int:
        """The most tokens in a text. RoBERTa and its kin count their positions on from the padding's id."""
        tables = (module for name, module in self.model.named_modules() if name.endswith("position_embeddings"))
        padding = getattr(next(tables, None), "padding_idx", None)
        skipped = 0 if padding is None else padding + 1
        return getattr(self.model.config, "max_position_embeddings", loading.UNLIMITED_POSITIONS) - skipped

    def freeze(self, layers: int) -> None:
        """Freeze the lowest layers with all that feeds them, and any weight that has no part in the result."""
        self.frozen = layers
        ids, mask = self._probe_batch()
        self.eval()
        with torch.enable_grad():
            trained = weights_behind(self._run(ids, mask))
            if layers:
                trained -= weights_behind(self.lower(ids, mask))
        for weight in self.parameters():
            weight.requires_grad_(weight in trained)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.frozen:  # without dropout, their output depends on the text alone and can be stored
            self.model.eval()
            for layer in self.layers[self.frozen :]:
                layer.train(mode)
        return self

    def forward(self, ids: Tensor, mask: Tensor, lower: Tensor | None = None) -> Tensor:
        """[B, L] to [B, L, D]. `lower` is the frozen layers' output, if that is stored."""
        return self._in_groups(self._run, ids, mask, *([] if lower is None else [lower]))

    def advance_blanks(self, ids: Tensor, mask: Tensor, lower: Tensor | None, blanks: Tensor) -> Tensor:
        """As `forward`, for RoBERTa. Above the frozen layers, only the token at each text's blank [B] goes on."""
        words = self.lower(ids, mask) if lower is None else lower
        return self.model.advance_one(words, mask, blanks, slice(self.frozen, None))

    @cached_property
    def predictor_weights(self) -> Mapping[str, Tensor]:
        """For `word_predictor`. Empty unless this is a pretrained RoBERTa whose lm_head predicts its word vectors."""
        if self.name and self.is_pretrained and self.is_roberta and self.model.config.tie_word_embeddings:
            with suppress(ReelError), torch.random.fork_rng([]):  # the rest of it has loaded before
                model = loading.load_weights(self.name, loading.library().AutoModelForMaskedLM, self.model.config)
                return {name: model.lm_head.get_parameter(name).detach() for name in word_predictor(1).state_dict()}
        return {}

    def word_vectors(self, words: Sequence[str]) -> tuple[Tensor, Tensor]:
        """The mean [words, D] of each word's tokens, as within a sentence, and whether it has only one [words]."""
        table = self.model.embeddings.word_embeddings.weight.detach()
        tokens = loading.tokenize(self.tokenizer, [f" {word}" for word in words])
        vectors = torch.stack([table[ids or [self.tokenizer.mask_token_id]].mean(0) for ids in tokens])
        return vectors, table.new_tensor([len(ids) == 1 for ids in tokens])

    def _run(self, ids: Tensor, mask: Tensor, lower: Tensor | None = None) -> Tensor:
        if self.is_roberta and lower is None:
            return self.model(self.model.embeddings(ids), mask)
        if self.is_roberta:
            return self.model(lower, mask, slice(self.frozen, None))
        with ExitStack() as stack:
            if self.model.config.model_type in FP32_ONLY:
                stack.enter_context(torch.autocast(ids.device.type, enabled=False))
            if lower is not None:
                output = lower if self._further_outputs is None else (lower, *[None] * self._further_outputs)
                for module in self.layers[: self.frozen]:
                    stack.enter_context(replaced_forward(module, lambda *_, **__: output))
            return self.model(input_ids=ids, attention_mask=mask.long(), return_dict=True).last_hidden_state

    def lower(self, ids: Tensor, mask: Tensor) -> Tensor:
        """[B, L] to [B, L, D]: the output of the highest frozen layer."""
        if self.is_roberta:
            return self.model(self.model.embeddings(ids), mask, slice(self.frozen))
        outputs = []

        def stop(layer: nn.Module, inputs: Any, output: Any) -> None:
            outputs.append(output)
            raise _LowerLayersDone

        with self.layers[self.frozen - 1].register_forward_hook(stop), suppress(_LowerLayersDone):
            self._run(ids, mask)
        [output] = outputs
        if isinstance(output, Tensor):
            return output
        self._further_outputs = len(output) - 1
        return output[0]

    def store(self, questions: Sequence[tuple[int, ...]], advance: Callable[[int], None]) -> bool:
        """On a CPU, run the frozen layers once per distinct question, if the outputs fit. A GPU just runs them."""
        new = [ids for ids in dict.fromkeys(questions) if ids not in self._stored]
        advance(len(set(questions)) - len(new))
        lengths = [len(ids) for ids in new]
        fits = (self._stored_positions + sum(lengths)) * self.width * 4 <= STORE_BYTES
        if not (self.frozen and fits and not next(self.parameters()).is_cuda and self._can_skip_layers):
            return False
        self._stored_positions += sum(lengths)
        # The longest first: each batch then fits in the memory that the last one freed, among the outputs that stay.
        for items in reversed(cut(range(len(new)), lengths, lambda count, _: count <= 128)):
            texts = tuple(new[item] for item in items)
            self._stored.update(zip(texts, self._lower_of(texts), strict=True))
            advance(len(items))
        return True

    def _lower_of(self, texts: tuple[tuple[int, ...], ...]) -> list[Tensor]:
        def compute() -> list[Tensor]:
            padded_outputs = self._in_groups(self.lower, *self.padded(texts))
            return [hidden[: len(ids)] for ids, hidden in zip(texts, padded_outputs, strict=True)]

        precision = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        return reused((self.name, self.frozen, precision, texts) if self.name else None, compute)

    def stored(self, questions: Sequence[tuple[int, ...]]) -> Tensor:
        return pad_sequence([self._stored[ids] for ids in questions], batch_first=True)

    def padded(self, questions: Sequence[Sequence[int]], length: int = 0) -> tuple[Tensor, Tensor]:
        """Their ids and mask [B, L], at least `length` long."""
        ids = torch.from_numpy(padded(questions, self.tokenizer.pad_token_id, length))
        return ids, torch.arange(ids.shape[1]) < torch.tensor([len(tokens) for tokens in questions])[:, None]

    def _probe_questions(self) -> list[list[int]]:
        words = random_words(self.tokenizer, 10).tolist()
        return [[self.tokenizer.cls_token_id, *part, self.tokenizer.sep_token_id] for part in (words, words[7:])]

    def _probe_batch(self) -> tuple[Tensor, Tensor]:
        ids, mask = self.padded(self._probe_questions())
        device = next(self.parameters()).device
        return ids.to(device), mask.to(device)

    def _ignores_padding(self) -> bool:
        short = self._probe_questions()[1]
        alone = self.model(input_ids=torch.tensor([short]), return_dict=True).last_hidden_state[0]
        return alone.shape == (len(short), self.width) and agree(
            self._run(*self._probe_batch())[1, : len(short)], alone
        )

    def _calls_its_layers(self) -> bool:
        """SqueezeBERT goes round them to their `forward`, so their output cannot be had."""
        calls: list[None] = []
        with ExitStack() as hooks, in_fp32(self):
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_hook(lambda *_: calls.append(None)))
            self._run(*self._probe_batch())
        return len(calls) == len(self.layers)

    @cached_property
    def _can_skip_layers(self) -> bool:
        """A family whose layers pass on more than the words' states has its frozen layers run every time."""
        if self.is_roberta:
            return True
        ids, mask = self._probe_batch()
        with in_fp32(self), suppress(Exception):  # each family has its own for a layer's output that it cannot use
            lower = self.lower(ids, mask).where(mask[..., None], 0)
            return agree(self._run(ids, mask, lower)[mask], self._run(ids, mask)[mask])
        return False

    def _in_groups(self, run: Callable[..., Tensor], ids: Tensor, mask: Tensor, *others: Tensor) -> Tensor:
        """On a CPU, where padding costs as much as words do, a batch of mixed lengths runs in groups without it."""
        if self.is_roberta or ids.is_cuda or mask.float().mean() > DENSE:
            return run(ids, mask, *others)
        groups = []
        for start in range(0, len(ids), GROUP):
            rows = slice(start, start + GROUP)
            length = int(mask[rows].sum(1).max())
            words = run(*(tensor[rows, :length] for tensor in (ids, mask, *others)))
            groups.append(F.pad(words, (0, 0, 0, ids.shape[1] - length)))
        return torch.cat(groups)


def _stored_by_library(run: Path) -> tuple[Any, Any]:
    config = loading.stored_config(run)
    if is_simplified := migration.is_from_format_1(config):
        config.is_decoder = False
    model, tokenizer = loading.load_architecture(run, loading.library().AutoModel, config)
    if is_simplified:
        migration.simplify_as_in_format_1(model)
    return model, tokenizer


def _layers_of(model: Any) -> tuple[nn.Module, ...]:
    """Empty where they are no single list, as in ALBERT, whose layers are one."""
    depth = getattr(model.config, "num_hidden_layers", 0)
    lists = {name: m for name, m in model.named_modules() if isinstance(m, nn.ModuleList) and len(m) == depth}
    outermost = [name for name in lists if not name.startswith(tuple(f"{other}." for other in lists))]
    return tuple(lists[outermost[0]]) if len(outermost) == 1 else ()
