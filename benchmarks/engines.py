"""Other engines that a team could serve a retrieval model with, behind the `predict` interface of a bundle."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from genrec_deploy.artifacts.manifest import open_checkpoint
from genrec_deploy.core.devices import Device, Precision
from genrec_deploy.ranking.modeling.block import Attention, FeedForward
from genrec_deploy.retrieval.config import DEFAULT_K, RetrievalConfig
from genrec_deploy.retrieval.inference.predictor import Retriever
from genrec_deploy.retrieval.inference.requests import parse_requests
from genrec_deploy.retrieval.modeling.sid_mlp import Head, ReadOut
from genrec_deploy.retrieval.modeling.t5 import Encoder
from genrec_deploy.runtime.registry import get_family


def load_eager_model(checkpoint_path: Path, device: Device, precision: Precision, threads: int | None) -> Any:
    """Return the model of a checkpoint of either family in eager PyTorch, with the default limits."""
    checkpoint = open_checkpoint(checkpoint_path)
    serving = get_family(checkpoint.manifest.family).serving
    return serving.load_eager_model(checkpoint, serving.resolve_limits({}), device, precision, threads)


def load_torch_compile_model(checkpoint_path: Path, device: Device, precision: Precision, threads: int | None) -> Any:
    """Return the eager model, with `torch.compile` on each submodule that has no data-dependent shapes."""
    model = load_eager_model(checkpoint_path, device, precision, threads)
    for submodule in model.module.modules():
        if isinstance(submodule, Encoder | ReadOut | Head | Attention | FeedForward):
            submodule.compile(dynamic=True)
    return model


class CTranslate2Teacher:
    """A random T5 with the sizes of `teacher`, in CTranslate2's int8. It needs the package ctranslate2.

    It decodes as many codes with as many beams as `teacher` does. It has no trie and returns tokens instead of items,
    so it does less work than a bundle.
    """

    def __init__(self, teacher: Retriever, threads: int) -> None:
        """Convert the model through a temporary directory, and load it."""
        import ctranslate2

        self.teacher = teacher
        with tempfile.TemporaryDirectory() as directory:
            _save_transformers_model(teacher.assets.config, Path(directory, "t5"))
            converter = ctranslate2.converters.TransformersConverter(f"{directory}/t5")
            model_path = converter.convert(f"{directory}/converted", quantization="int8")
            self.translator = ctranslate2.Translator(model_path, compute_type="int8", intra_threads=threads)

    def predict(self, requests: Sequence[Mapping[str, Any]]) -> list[list[list[str]]]:
        """Return the tokens of the `DEFAULT_K` best semantic IDs for each request."""
        tokens, _ = self.teacher.encode_requests(*parse_requests(requests))
        level_count = self.teacher.assets.config.vocabulary.level_count
        results = self.translator.translate_batch(
            [list(map(str, history.tolist())) for history in tokens.split_histories()],
            beam_size=self.teacher.limits.beam,
            num_hypotheses=DEFAULT_K,
            min_decoding_length=level_count,
            max_decoding_length=level_count,
            max_input_length=0,
        )
        return [result.hypotheses for result in results]


def _save_transformers_model(config: RetrievalConfig, directory: Path) -> None:
    """Save a random T5, and a tokenizer whose token for each ID is that ID as text."""
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel
    from transformers import PreTrainedTokenizerFast, T5Config, T5ForConditionalGeneration

    assert config.t5
    vocabulary = config.vocabulary
    t5_config = T5Config(
        vocab_size=vocabulary.size,
        d_model=config.t5.width,
        d_kv=config.t5.head_width,
        d_ff=config.t5.hidden,
        num_heads=config.t5.heads,
        num_layers=config.t5.encoder_layers,
        num_decoder_layers=config.t5.decoder_layers,
        decoder_start_token_id=vocabulary.start,
    )
    torch.manual_seed(0)
    T5ForConditionalGeneration(t5_config).save_pretrained(directory)
    start_token = str(vocabulary.start)
    word_model = WordLevel({str(token): token for token in range(vocabulary.size)}, start_token)
    special_tokens = {"pad_token": start_token, "unk_token": start_token, "eos_token": str(vocabulary.end)}
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(word_model), **special_tokens).save_pretrained(directory)
