"""Finds where the model mixes tokens, and refuses a run that would cut through such a place.

A layout gives a rank only some samples, and context parallelism, masked documents and sampling each
cut a sample into parts. All of that is right only if, outside the declared mixers, a part gives the
same results alone as within the whole. So the probe runs a narrow copy of the model on a whole
batch and records it, and then runs each part and compares.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.config.schema import Model
from torchtitan_like.errors import UserError
from torchtitan_like.model import BlockOutput, Llama
from torchtitan_like.model.attention import Attend
from torchtitan_like.model.context import Cache, Mixer
from torchtitan_like.model.narrow import (
    Sample,
    WithoutRandomness,
    differs,
    first_found,
    narrow_shape,
    random_model,
)
from torchtitan_like.model.probe_pieces import differs_by_heads, differs_by_piece

_BATCH, _SEQ, _CUT = 2, 12, 5
_ALL = slice(None)
_Part = tuple[slice, slice]  # samples, and tokens of each
_SAMPLES: list[_Part] = [(slice(0, 1), _ALL), (slice(1, 2), _ALL)]
_STRETCHES: list[_Part] = [(_ALL, slice(0, _CUT)), (_ALL, slice(_CUT, _SEQ))]
_PROMPT_AND_TWO_TOKENS: list[_Part] = [
    (_ALL, slice(0, _CUT)),
    (_ALL, slice(_CUT, _CUT + 1)),
    (_ALL, slice(_CUT + 1, _CUT + 2)),
]

_OWN_FORWARD = "the model's own forward"
_DOCUMENTS = "training.document_mask (which chat data turns on)"
_CONTEXT = "parallelism.context_parallel_degree"
_SAMPLING = "Sampling, which gives the model one token at a time,"


def check_mixing(
    shape: Model,
    device: torch.device,
    *,
    fold: bool = False,
    documents: bool = False,
    context_parallel: bool = False,
    sampling: bool = False,
) -> None:
    """Refuse a model that is wrong under the cuts that are turned on here."""
    model = random_model(narrow_shape(shape), device)
    asked = {_DOCUMENTS: documents, _CONTEXT: context_parallel, _SAMPLING: sampling}
    cuts = [name for name, is_on in asked.items() if is_on]
    for path, mixer in _mixers(model).items():
        for cut in cuts:
            _check_declared(path, mixer, cut)

    sample = Sample.random(model, _BATCH, _SEQ)
    with WithoutRandomness(), torch.set_grad_enabled(not sampling):
        recording = _Recording(model, sample, fold)
        if not sampling and (place := recording.first_difference(_SAMPLES)):
            raise UserError(
                f"In {place}, one sample of a batch affects another, so each layout and batch size "
                "would train another model. Activations may be folded to [batch*seq, dim]: view "
                "them as [batch, seq, dim] before mixing tokens (docs/forking.md)."
            )
        if cuts and (place := recording.first_difference(_STRETCHES)):
            raise UserError(
                f"{cuts[0]} needs to know where the model mixes tokens, but {place} reads other "
                "tokens outside a Mixer. Move that code into a Mixer, take a token's place from "
                "context.positions, and take labels further ahead from later_labels "
                "(docs/forking.md)."
            )
        claims = [
            finding
            for path, inputs in recording.mixer_inputs.items()
            for finding in _try_claims(model, path, inputs, documents, context_parallel, sampling)
        ]
        if problem := first_found(claims):
            raise UserError(problem)
        if sampling and (place := _SamplingRecording(model, sample).first_cached_difference()):
            raise UserError(
                f"{_SAMPLING} gets other results in {place} than a forward over the whole text. "
                "Keep earlier tokens with context.with_past, which has an entry for each call of "
                "a mixer, and give every call the forward's one context (docs/forking.md)."
            )


def _mixers(model: Llama) -> dict[str, Mixer]:
    return {path: module for path, module in model.named_modules() if isinstance(module, Mixer)}


def _check_declared(path: str, mixer: Mixer, cut: str) -> None:
    attribute = {
        _DOCUMENTS: "handles_documents",
        _CONTEXT: "context_parallel",
        _SAMPLING: "handles_sampling",
    }[cut]
    if not getattr(mixer, attribute):
        raise UserError(
            f"{cut} does not work with {path}, since {type(mixer).__name__}.{attribute} is "
            f"{getattr(mixer, attribute)}. docs/forking.md says how a Mixer can support it."
        )


@torch.no_grad()
def _try_claims(
    model: Llama,
    path: str,
    inputs: list[Tensor],
    documents: bool,
    context_parallel: bool,
    sampling: bool,
) -> list[tuple[str, Tensor]]:
    """Test what the mixer says it can do. Return (message, failed) for each claim."""
    mixer, device = model.get_submodule(path), inputs[0].device
    places = torch.arange(_SEQ, device=device).expand(_BATCH, _SEQ)
    restarted = torch.where(places < _CUT, places, places - _CUT)

    def run(tokens: slice, positions: Tensor, **options: Any) -> Tensor:
        context = model.make_context(positions, **options)
        return mixer(*(x[:, tokens] for x in inputs), context)

    findings = []
    if documents:
        together = run(_ALL, restarted, max_documents=2 * _BATCH)
        alone = torch.cat([run(tokens, restarted[:, tokens]) for _, tokens in _STRETCHES], dim=1)
        problem = (
            f"{path} sets handles_documents, but one document affects the next in it. Make it "
            f"start afresh wherever context.positions is 0, or turn {_DOCUMENTS} off."
        )
        findings.append((problem, differs(together, alone)))
    if context_parallel and isinstance(mixer, Attend) and mixer.context_parallel == "gather_keys":
        problem = (
            f"{_CONTEXT} gives {path} only some pieces of a sample, and it then computes other "
            f'results. Set {type(mixer).__name__}.context_parallel = "gather_inputs", which runs '
            "it on the whole sample (docs/forking.md)."
        )
        findings.append((problem, differs_by_piece(model, mixer, inputs, places)))
        if documents:
            findings.append(
                (problem, differs_by_piece(model, mixer, inputs, restarted, 2 * _BATCH))
            )
    if context_parallel and isinstance(mixer, Mixer) and mixer.context_parallel == "split_heads":
        problem = (
            f"{_CONTEXT} gives {path} only some of its heads, and it then computes other results. "
            "Give its inputs an even number of heads in dim 2, and read its weights through "
            '`own_heads`, or set its context_parallel = "gather_inputs" (docs/forking.md).'
        )
        findings.append((problem, differs_by_heads(mixer, inputs, model.make_context(places))))
    if sampling:
        cache: Cache = {}
        calls = [slice(0, _CUT), *(slice(at, at + 1) for at in range(_CUT, _SEQ))]
        in_turn = torch.cat(
            [run(tokens, places[:, tokens], cache=cache) for tokens in calls], dim=1
        )
        problem = (
            f"{path} sets handles_sampling, but gives other results when it gets one token at a "
            "time. Have it keep what it needs of earlier tokens, with context.with_past."
        )
        findings.append((problem, differs(in_turn, run(_ALL, places))))
    return findings


class _Recording:
    """The whole batch's tensors, as they enter and leave the mixers and the larger modules.

    When a part is run, each of its tensors is compared with the recorded one, and then replaced by
    it. So a mixer passes on what it computed from the whole batch, and rounding does not pile up.
    """

    def __init__(self, model: Llama, sample: Sample, fold: bool) -> None:
        self.model, self.sample, self.fold = model, sample, fold
        self.mixer_inputs: dict[str, list[Tensor]] = {}
        self._tensors: dict[tuple, list[Tensor | None]] = defaultdict(list)
        self._unread: dict[tuple, deque[Tensor | None]] = {}
        self._part: _Part | None = None
        self._findings: list[tuple[str, Tensor]] = []
        with self._hooked():
            self.result = self._forward(sample)

    def first_difference(self, parts: list[_Part]) -> str | None:
        """Run the parts one by one, and name the first module that is not as it was recorded."""
        self._findings, total = [], torch.zeros_like(self.result)
        for part in parts:
            total += self._run_part(part)
        self._findings.append((_OWN_FORWARD, differs(total, self.result, tolerance=1e-5)))
        return first_found(self._findings)

    def _forward(self, sample: Sample) -> Tensor:
        return self.model(*sample.as_inputs(self.fold)).detach()

    def _run_part(self, part: _Part) -> Tensor:
        self._part = part
        self._unread = {key: deque(tensors) for key, tensors in self._tensors.items()}
        with self._hooked():
            return self._forward(Sample(*(x[part] for x in self.sample)))

    def _mixers_must_match(self) -> bool:
        """A mixer may mix a sample's tokens, but not the samples."""
        return self._part in _SAMPLES

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        with ExitStack() as stack:
            for path, module in self.model.named_modules():
                # Deeper ones may order their tokens otherwise, as experts and convolutions do.
                depth = 2 if path.startswith("layers.") else 0
                if isinstance(module, Mixer) or (path and path.count(".") <= depth):
                    stack.enter_context(module.register_forward_pre_hook(partial(self._in, path)))
                    stack.enter_context(module.register_forward_hook(partial(self._out, path)))
            yield

    def _in(self, path: str, module: nn.Module, inputs: tuple) -> tuple:
        caller = path.rpartition(".")[0].removesuffix("layers") or _OWN_FORWARD
        if not isinstance(module, Mixer):
            return *(self._visit((path, "in"), x, caller) for x in inputs[:1]), *inputs[1:]
        *tensors, context = inputs
        if self._part is None:
            self.mixer_inputs[path] = [x.detach() for x in tensors]
        return *(self._visit((path, "in"), x, caller, in_mixer=True) for x in tensors), context

    def _out(self, path: str, module: nn.Module, _inputs: tuple, result: Any) -> Any:
        if isinstance(module, Mixer):
            blamed = path if self._mixers_must_match() else None
            return self._visit((path, "out"), result, blamed, in_mixer=True)
        if isinstance(result, BlockOutput):
            return result._replace(stream=self._visit((path, "out"), result.stream, path))
        return self._visit((path, "out"), result, path)

    def _visit(self, key: tuple, x: Any, blamed: str | None, in_mixer: bool = False) -> Any:
        """Record `x`, or compare it with its part of the record and return that part."""
        if self._part is None:
            self._tensors[key].append(self._by_token(x, in_mixer))
            return x
        whole = self._unread[key].popleft()
        if whole is None:
            return x
        expected = whole[self._part].reshape(x.shape)
        if blamed is not None:
            self._findings.append((blamed, differs(x, expected)))
        return expected.clone()

    def _by_token(self, x: Any, in_mixer: bool) -> Tensor | None:
        """View a tensor of the whole batch as [batch, seq, ...], if it is laid out by token."""
        if not isinstance(x, Tensor) or not x.is_floating_point():
            return None
        if in_mixer:
            return x.detach().clone()
        tokens = (_BATCH * _SEQ,) if self.fold else (_BATCH, _SEQ)
        if x.shape != (*tokens, self.model.shape.dim):
            return None
        return x.detach().reshape(_BATCH, _SEQ, -1).clone()


class _SamplingRecording(_Recording):
    """A recording of the forward that returns logits, whose parts share a cache as in sampling."""

    def __init__(self, model: Llama, sample: Sample) -> None:
        self._cache: Cache | None = None
        super().__init__(model, sample, fold=False)

    def first_cached_difference(self) -> str | None:
        """Continue a prompt, and name the first module that is not as it was recorded."""
        self._findings, self._cache = [], {}
        for part in _PROMPT_AND_TWO_TOKENS:
            logits = self._run_part(part)
            self._findings.append((_OWN_FORWARD, differs(logits, self.result[part])))
        return first_found(self._findings)

    def _forward(self, sample: Sample) -> Tensor:
        tokens, positions, *_ = sample.as_inputs(self.fold)
        return self.model(tokens, positions, cache=self._cache)

    def _mixers_must_match(self) -> bool:
        return True  # the cache gives them the earlier tokens
